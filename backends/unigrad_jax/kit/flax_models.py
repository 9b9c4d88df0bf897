"""The suite's nets in Flax's two APIs, which name and lay out most weights alike."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import numpy as np
from flax import linen, nnx
from jax import numpy as jnp

import unigrad as ug
from unigrad.conformance import nets
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights

from .ops import OPS


def _conv_options(spec: nets.Conv) -> dict[str, Any]:
    padding = spec.padding if spec.fill == "zeros" else spec.fill.upper()
    return {
        "strides": spec.stride,
        "padding": padding,
        "kernel_dilation": spec.dilation,
        "feature_group_count": spec.groups,
    }


def _values(spec: nets.Layer, w: LayerWeights) -> dict[str, Any]:
    """A layer's parameters as a nest with Flax's names."""
    if isinstance(spec, nets.Embedding):
        return {"embedding": w["table"]}
    if isinstance(spec, nets.Attention):
        heads = (spec.heads, spec.size // spec.heads)
        inward = {
            name: {"kernel": w[name[0]].reshape(-1, *heads), "bias": w[f"{name[0]}_bias"].reshape(heads)}
            for name in ("query", "key", "value")
        }
        return inward | {"out": {"kernel": w["o"].reshape(*heads, -1), "bias": w["o_bias"]}}
    return {key: w[key] for key in spec.shapes()}


def _adapt(spec: nets.Layer, layer: Any) -> Any:
    if isinstance(spec, nets.Attention) and spec.causal:
        return lambda x: layer(x, mask=jnp.tri(x.shape[1], dtype=bool))
    if isinstance(spec, nets.Embedding) and spec.padding_id is not None:
        return lambda x: layer(x) * (x != spec.padding_id)[..., None]
    return layer


def _nnx_layer(spec: nets.Layer, w: LayerWeights, dtype: str) -> tuple[Any, dict[str, Any]]:
    common = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
    # The weights are replaced anyway, and JAX would compile a random initialiser for each shape.
    blank = {"kernel_init": lambda key, shape, dtype: np.zeros(shape, dtype), **common}
    values = _values(spec, w)
    match spec:
        case nets.Dense():
            return nnx.Linear(spec.inputs, spec.outputs, use_bias=spec.bias, **blank), values
        case nets.Conv():
            return nnx.Conv(spec.inputs, spec.outputs, spec.window, **_conv_options(spec), **blank), values
        case nets.LayerNorm():
            return nnx.LayerNorm(spec.size, epsilon=EPSILON, use_bias=spec.bias, **common), values
        case nets.RMSNorm():
            return nnx.RMSNorm(spec.size, epsilon=EPSILON, **common), values
        case nets.GroupNorm():
            return nnx.GroupNorm(spec.size, spec.groups, epsilon=EPSILON, **common), values
        case nets.BatchNorm():
            return nnx.BatchNorm(spec.size, epsilon=EPSILON, **common), values | {
                "mean": w["mean"],
                "var": w["variance"],
            }
        case nets.Embedding():
            return nnx.Embed(spec.tokens, spec.size, embedding_init=blank["kernel_init"], **common), values
        case nets.Attention():
            return nnx.MultiHeadAttention(spec.heads, spec.size, decode=False, **blank), values
        case nets.Recurrent():
            cell = {"dense_i": {"kernel": w["kernel"]}, "dense_h": {"kernel": w["recurrent"]}}
            cell["dense_h" if spec.cell == "lstm" else "dense_i"]["bias"] = w["bias"]
            kind = nnx.OptimizedLSTMCell if spec.cell == "lstm" else nnx.GRUCell
            layer = kind(spec.inputs, spec.size, recurrent_kernel_init=blank["kernel_init"], **blank)
            return nnx.RNN(layer), {"cell": cell}
        case nets.Dropout():
            return nnx.Dropout(spec.rate, rngs=nnx.Rngs(0)), {}
    raise TypeError(f"the NNX kit has no layer for {spec}")


def _fill(node: Any, values: dict[str, Any], array: Any) -> None:
    for name, value in values.items():
        if isinstance(value, dict):
            _fill(getattr(node, name), value, array)
        else:
            getattr(node, name).set_value(array(value))


class NNXModel(nnx.Module):
    def __init__(self, net: Net, weights: Weights, array: Any, dtype: str) -> None:
        self.net = net
        for name, spec in net.layers.items():
            if isinstance(spec, nets.Weight):
                layer = nnx.Param(array(weights[name]["value"]))
            elif isinstance(spec, nets.Same):
                layer = getattr(self, spec.layer)
            else:
                layer, values = _nnx_layer(spec, weights[name], dtype)
                _fill(layer, values, array)
            setattr(self, name, layer)
        self.eval()

    def layer(self, name: str) -> Any:
        spec, layer = self.net.spec(name), getattr(self, name)
        return layer[...] if isinstance(spec, nets.Weight) else _adapt(spec, layer)

    def __call__(self, *inputs: Any) -> Any:
        scope = Scope(self.net, OPS, self.layer, lambda name: getattr(self, name).embedding[...])
        return self.net.forward(scope, *inputs)


class JittedNNXModel(NNXModel):
    __call__ = nnx.jit(NNXModel.__call__)


def _linen_layer(spec: nets.Layer) -> Any:
    match spec:
        case nets.Dense():
            return partial(linen.Dense, spec.outputs, spec.bias)
        case nets.Conv():
            return partial(linen.Conv, spec.outputs, spec.window, **_conv_options(spec))
        case nets.LayerNorm():
            return partial(linen.LayerNorm, EPSILON, use_bias=spec.bias)
        case nets.RMSNorm():
            return partial(linen.RMSNorm, EPSILON)
        case nets.GroupNorm():
            return partial(linen.GroupNorm, spec.groups, epsilon=EPSILON)
        case nets.BatchNorm():
            return partial(linen.BatchNorm, use_running_average=True, epsilon=EPSILON)
        case nets.Embedding():
            return partial(linen.Embed, spec.tokens, spec.size)
        case nets.Attention():
            return partial(linen.MultiHeadDotProductAttention, spec.heads)
        case nets.Recurrent():
            cell = partial(linen.LSTMCell if spec.cell == "lstm" else linen.GRUCell, spec.size)
            return lambda name: linen.RNN(cell(name=name))
        case nets.Dropout():
            return partial(linen.Dropout, spec.rate, deterministic=True)
    raise TypeError(f"the Linen kit has no layer for {spec}")


def _linen_values(spec: nets.Layer, w: LayerWeights) -> Any:
    if isinstance(spec, nets.Weight):
        return w["value"]
    if not isinstance(spec, nets.Recurrent):
        return _values(spec, w)
    gates, cell = "ifgo" if spec.cell == "lstm" else "rzn", {}
    for index, gate in enumerate(gates):
        part = {key: np.split(value, len(gates), -1)[index] for key, value in w.items()}
        cell[f"i{gate}"], cell[f"h{gate}"] = {"kernel": part["kernel"]}, {"kernel": part["recurrent"]}
        cell[f"h{gate}" if spec.cell == "lstm" else f"i{gate}"]["bias"] = part["bias"]
        if gate == "n":
            cell["hn"]["bias"] = part["spare_bias"]
    return cell


class LinenModel(linen.Module):
    net: Net

    @linen.compact
    def __call__(self, *inputs: Any) -> Any:
        layers: dict[str, Any] = {}
        for name, spec in self.net.layers.items():
            if isinstance(spec, nets.Weight):
                layers[name] = self.param(name, linen.initializers.zeros, spec.shape)
            elif not isinstance(spec, nets.Same):
                layers[name] = _linen_layer(spec)(name=name)

        def layer(name: str) -> Any:
            return _adapt(self.net.spec(name), layers[self.net.owner(name)])

        return self.net.forward(Scope(self.net, OPS, layer, lambda name: layers[name].embedding), *inputs)


def linen_model(net: Net, weights: Weights, array: Any) -> Any:
    params = {name: _linen_values(spec, weights[name]) for name, spec in net.layers.items() if spec.shapes()}
    statistics = {
        name: {"mean": array(w["mean"]), "var": array(w["variance"])} for name, w in weights.items() if "mean" in w
    }
    module, rngs = LinenModel(net), {"dropout": jax.random.key(0)}

    def apply(params: Any, *inputs: Any) -> Any:
        variables = {"params": params, "batch_stats": statistics}
        return module.apply(variables, *inputs, rngs=rngs, mutable=["batch_stats"])[0]

    return ug.Functional(apply, jax.tree.map(array, params))
