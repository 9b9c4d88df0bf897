"""The suite's nets in Equinox, whose layers take one sample each, channels first."""

from __future__ import annotations

from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax import numpy as jnp

from unigrad.conformance import nets
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights

from .ops import OPS


def _layer(spec: nets.Layer, w: LayerWeights) -> tuple[Any, list[Any]]:
    """A function of a key that makes the layer, and its arrays in the order of its fields."""
    nn, values = eqx.nn, [w[key] for key in spec.shapes()]
    match spec:
        case nets.Dense():
            return partial(nn.Linear, spec.inputs, spec.outputs, spec.bias), [w["kernel"].T, *values[1:]]
        case nets.Conv():
            rank = len(spec.window)
            values = [np.moveaxis(w["kernel"], (-1, -2), (0, 1)), w["bias"].reshape(-1, *[1] * rank)]
            return partial(nn.Conv, rank, *spec.arguments, padding_mode=spec.fill.upper()), values
        case nets.LayerNorm():
            return lambda key: nn.LayerNorm(spec.size, EPSILON, use_bias=spec.bias), values
        case nets.RMSNorm():
            return lambda key: nn.RMSNorm(spec.size, EPSILON, use_bias=False), values
        case nets.GroupNorm():
            return lambda key: nn.GroupNorm(spec.groups, spec.size, EPSILON), values
        case nets.Embedding():
            return partial(nn.Embedding, spec.tokens, spec.size), values
        case nets.Attention():
            biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
            values = [value for part in "qkvo" for value in (w[part].T, w[f"{part}_bias"])]
            return partial(nn.MultiheadAttention, spec.heads, spec.size, **biases), values
        case nets.Recurrent():
            values = [w["kernel"].T, w["recurrent"].T, w["bias"]]
            if spec.cell == "lstm":
                return partial(nn.LSTMCell, spec.inputs, spec.size), values
            return partial(nn.GRUCell, spec.inputs, spec.size), [*values, w["spare_bias"][-spec.size :]]
        case nets.Dropout():
            return lambda key: nn.Dropout(spec.rate), []
    raise TypeError(f"the Equinox kit has no layer for {spec}")


def _filled(layer: Any, arrays: list[Any]) -> Any:
    remaining = iter(arrays)
    return jax.tree.map(lambda x: next(remaining) if hasattr(x, "shape") else x, layer)


def _batch_norm(spec: nets.BatchNorm, w: LayerWeights, array: Any) -> tuple[Any, Any]:
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(spec.size, "batch", EPSILON, mode="batch")
    state = state.set(layer.batch_state_index, (array(w["mean"]), array(w["variance"])))
    return _filled(layer, [array(w["scale"]), array(w["bias"])]), state


def _recur(spec: nets.Recurrent, cell: Any, sequence: Any) -> Any:
    def step(state: Any, x: Any) -> Any:
        state = cell(x, state)
        return state, state[0] if spec.cell == "lstm" else state

    zeros = jnp.zeros(spec.size, sequence.dtype)
    return jax.lax.scan(step, (zeros, zeros) if spec.cell == "lstm" else zeros, sequence)[1]


def _batched(spec: nets.Layer, layer: Any, state: Any, x: Any) -> Any:
    match spec:
        case nets.BatchNorm():
            fresh = jax.tree.map(lambda leaf: leaf, state)  # a pass in training mode uses its state up
            normalise = jax.vmap(lambda sample: layer(sample, fresh)[0], axis_name="batch")
            return jnp.moveaxis(normalise(jnp.moveaxis(x, -1, 1)), 1, -1)
        case nets.Conv() | nets.GroupNorm():
            return jnp.moveaxis(jax.vmap(layer)(jnp.moveaxis(x, -1, 1)), 1, -1)
        case nets.Attention():
            mask = jnp.tri(x.shape[1], dtype=bool) if spec.causal else None
            return jax.vmap(lambda sample: layer(sample, sample, sample, mask))(x)
        case nets.Recurrent():
            return jax.vmap(partial(_recur, spec, layer))(x)
        case nets.Dropout():
            return layer(x, key=jax.random.key(0))
    for _ in range(x.ndim - (not isinstance(spec, nets.Embedding))):
        layer = jax.vmap(layer)
    if isinstance(spec, nets.Embedding) and spec.padding_id is not None:
        return layer(x) * (x != spec.padding_id)[..., None]
    return layer(x)


def equinox_model(net: Net, weights: Weights, array: Any) -> Any:
    layers, states = {}, {}
    for name, spec in net.layers.items():
        if isinstance(spec, nets.Weight):
            layers[name] = array(weights[name]["value"])
        elif isinstance(spec, nets.BatchNorm):
            layers[name], states[name] = _batch_norm(spec, weights[name], array)
        elif not isinstance(spec, nets.Same):
            make, values = _layer(spec, weights[name])
            outline = eqx.filter_eval_shape(make, key=jax.random.key(0))
            layers[name] = _filled(outline, [array(value) for value in values])

    def call(self: Any, *inputs: Any) -> Any:
        def layer(name: str) -> Any:
            spec, value = net.spec(name), getattr(self, net.owner(name))
            return value if isinstance(spec, nets.Weight) else partial(_batched, spec, value, states.get(name))

        return net.forward(Scope(net, OPS, layer, lambda name: getattr(self, name).weight), *inputs)

    # An Equinox module declares its fields in its class.
    members = {"__annotations__": dict.fromkeys(layers, Any), "__call__": call, "__module__": __name__}
    kind = type(eqx.Module)("Model", (eqx.Module,), members)
    return eqx.nn.inference_mode(kind(**layers))
