"""The suite's nets in Gluon."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from unigrad.conformance import nets
from unigrad.conformance.kit import Function
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights

from .ops import OPS, mx, namespace

nn = mx.gluon.nn


class Composed(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    """A layer that Gluon lacks: `function(F, x, **parameters)`."""

    def __init__(self, function: Function, **shapes: nets.Shape) -> None:
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, self.params.get(name, shape=shape))

    def hybrid_forward(self, F: Any, x: Any, **parameters: Any) -> Any:
        return self.function(F, x, **parameters)


def _rms_norm(F: Any, x: Any, gamma: Any) -> Any:
    return F.broadcast_mul(F.broadcast_div(x, F.sqrt(F.mean(F.square(x), axis=-1, keepdims=True) + EPSILON)), gamma)


def _layer_norm(F: Any, x: Any, gamma: Any) -> Any:
    return F.LayerNorm(x, gamma, F.zeros_like(gamma), eps=EPSILON)


def _group_norm(groups: int, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
    """Gluon's own layer has one scale per group, not per channel."""
    grouped = x.reshape((0, groups, -1))
    centred = F.broadcast_sub(grouped, grouped.mean(axis=2, keepdims=True))
    spread = F.sqrt(F.square(centred).mean(axis=2, keepdims=True) + EPSILON)
    normal = F.reshape_like(F.broadcast_div(centred, spread), x)
    return F.broadcast_add(F.broadcast_mul(normal, gamma.reshape((1, -1, 1, 1))), beta.reshape((1, -1, 1, 1)))


class Attention(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    def __init__(self, spec: nets.Attention) -> None:
        super().__init__()
        self.spec = spec
        for part in "qkvo":
            setattr(self, part, nn.Dense(spec.size, in_units=spec.size, flatten=False))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        heads = self.spec.heads
        q, k, v = (
            layer(x).reshape((0, 0, heads, -1)).swapaxes(1, 2).reshape((-3, 0, 0)) for layer in (self.q, self.k, self.v)
        )
        scores = F.batch_dot(q, k, transpose_b=True) / (self.spec.size / heads) ** 0.5
        if self.spec.causal:
            time = F.contrib.arange_like(x, axis=1)
            future = F.broadcast_greater(time.reshape((1, 1, -1)), time.reshape((1, -1, 1)))
            scores = F.broadcast_sub(scores, future * 1e4)
        mixed = F.batch_dot(F.softmax(scores), v)
        return self.o(mixed.reshape((-4, -1, heads, 0, 0)).swapaxes(1, 2).reshape((0, 0, -1)))


def _block(spec: nets.Layer, w: LayerWeights) -> tuple[Any, dict[str, Any]]:
    """The layer, and its parameters' values by attribute path."""
    affine = {"gamma": w.get("scale"), "beta": w.get("bias")}
    match spec:
        case nets.Dense():
            layer = nn.Dense(spec.outputs, in_units=spec.inputs, use_bias=spec.bias, flatten=False)
            return layer, {"weight": w["kernel"].T, "bias": w.get("bias")}
        case nets.Conv():
            padding = spec.padding if spec.fill == "zeros" else 0
            layer = getattr(nn, f"Conv{len(spec.window)}D")(
                spec.outputs, spec.window, spec.stride, padding, spec.dilation, spec.groups, in_channels=spec.inputs
            )
            return layer, {"weight": np.moveaxis(w["kernel"], (-1, -2), (0, 1)), "bias": w["bias"]}
        case nets.LayerNorm() if not spec.bias:  # Gluon's own layer would keep a frozen bias.
            return Composed(_layer_norm, gamma=(spec.size,)), affine
        case nets.LayerNorm():
            return nn.LayerNorm(epsilon=EPSILON, in_channels=spec.size), affine
        case nets.RMSNorm():
            return Composed(_rms_norm, gamma=(spec.size,)), affine
        case nets.GroupNorm() if spec.groups == spec.size:
            return nn.GroupNorm(spec.groups, EPSILON), affine
        case nets.GroupNorm():
            return Composed(partial(_group_norm, spec.groups), gamma=(spec.size,), beta=(spec.size,)), affine
        case nets.BatchNorm():
            statistics = {"running_mean": w["mean"], "running_var": w["variance"]}
            return nn.BatchNorm(epsilon=EPSILON, in_channels=spec.size), affine | statistics
        case nets.Embedding():
            return nn.Embedding(spec.tokens, spec.size, sparse_grad=spec.sparse), {"weight": w["table"]}
        case nets.Attention():
            kernels = {f"{part}.weight": w[part].T for part in "qkvo"}
            return Attention(spec), kernels | {f"{part}.bias": w[f"{part}_bias"] for part in "qkvo"}
        case nets.Recurrent():
            return getattr(mx.gluon.rnn, spec.cell.upper())(spec.size, layout="NTC", input_size=spec.inputs), {
                "l0_i2h_weight": w["kernel"].T,
                "l0_h2h_weight": w["recurrent"].T,
                "l0_i2h_bias": w["bias"],
                "l0_h2h_bias": w["spare_bias"],
            }
        case nets.Dropout():
            return nn.Dropout(spec.rate), {}
    raise TypeError(f"the MXNet kit has no layer for {spec}")


def _pad(spec: nets.Conv, x: Any) -> Any:
    F, width = namespace(x), spec.padding
    if spec.fill == "reflect":
        return F.pad(x, mode="reflect", pad_width=(0, 0, 0, 0, *[width] * 4))
    for axis in (2, 3):
        x = F.concat(x.slice_axis(axis, -width, None), x, x.slice_axis(axis, 0, width), dim=axis)
    return x


class Model(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    def __init__(self, net: Net, weights: Weights, context: Any, dtype: str) -> None:
        super().__init__()
        self.net = net
        values = {}
        for name, spec in net.layers.items():
            if isinstance(spec, nets.Weight):
                layer = self.params.get(name, shape=spec.shape)
                values[name] = weights[name]["value"]
            elif isinstance(spec, nets.Same):
                layer = getattr(self, spec.layer)
            else:
                layer, own = _block(spec, weights[name])
                values |= {f"{name}.{path}": value for path, value in own.items() if value is not None}
            setattr(self, name, layer)
        self.cast(dtype)
        self.initialize(mx.init.Zero(), context)
        for path, value in values.items():
            parameter: Any = self
            for attribute in path.split("."):
                parameter = getattr(parameter, attribute)
            parameter.set_data(mx.nd.array(value, context, parameter.dtype))

    def hybrid_forward(self, F: Any, x: Any, *more: Any, **bare: Any) -> Any:
        def layer(name: str) -> Any:
            spec, block = self.net.spec(name), bare[name] if name in bare else getattr(self, name)
            if isinstance(spec, nets.Conv) and spec.fill != "zeros":
                return lambda x: block(_pad(spec, x))
            if isinstance(spec, nets.Embedding) and spec.padding_id is not None:
                return lambda x: F.broadcast_mul(block(x), (x != spec.padding_id).astype("float32").expand_dims(-1))
            return block

        def table(name: str) -> Any:
            weight = getattr(self, name).weight
            return weight.var() if F is mx.sym else weight.data(x.context)

        return self.net.forward(Scope(self.net, OPS, layer, table), x, *more)
