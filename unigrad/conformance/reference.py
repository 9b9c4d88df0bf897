"""The layers and operators in plain NumPy: the function whose finite differences are the right answer."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from . import nets
from .nets import EPSILON, LayerWeights, Net, Scope

Array = np.ndarray


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _log_softmax(x: Array) -> Array:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _windows(x: Array) -> Array:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels)


# Every kit offers these. Reductions and softmax take the last axis unless told otherwise. The arithmetic
# signs serve for equal shapes and Python numbers; `add`, `mul` and `div` broadcast.
OPS = SimpleNamespace(
    exp=np.exp,
    log=np.log,
    sqrt=np.sqrt,
    sin=np.sin,
    tanh=np.tanh,
    abs=np.abs,
    sigmoid=_sigmoid,
    relu=lambda x: np.maximum(x, 0),
    relu_in_place=lambda x: np.maximum(x, 0),
    softplus=lambda x: np.log1p(np.exp(x)),
    softmax=lambda x: np.exp(_log_softmax(x)),
    log_softmax=_log_softmax,
    sign=np.sign,
    round=np.round,
    floor=np.floor,
    clip=np.clip,
    maximum=np.maximum,
    add=np.add,
    mul=np.multiply,
    div=np.divide,
    where_positive=lambda test, a, b: np.where(test > 0, a, b),
    sum=lambda x, axis=-1: x.sum(axis),
    mean=lambda x, axis=-1: x.mean(axis),
    max=lambda x: x.max(-1),
    prod=lambda x: x.prod(-1),
    norm=lambda x: np.sqrt((x * x).sum(-1)),
    matmul=np.matmul,
    einsum=lambda x, w: np.tensordot(x, w, 1),  # the last axis of x with the first of w
    reshape=np.reshape,
    transpose=np.transpose,
    concat=lambda *parts: np.concatenate(parts, -1),
    split=lambda x: np.split(x, 2, -1),
    positions=lambda count, like: np.arange(count),
    # Convolution, pooling, group and batch normalisation stand between `to_image` and `from_image`,
    # which go to and from the framework's own layout.
    to_image=lambda x, rank=4: x,
    from_image=lambda x, rank=4: x,
    max_pool=lambda x: _windows(x).max((2, 4)),
    average_pool=lambda x: _windows(x).mean((2, 4)),
    # These change how a framework runs a function, and not its value.
    stop_gradient=lambda x: x,
    number=lambda x: float(x.sum()),
    checkpoint=lambda function, x: function(x),
    reentrant_checkpoint=lambda function, x: function(x),
    custom_cube=lambda x: x**3,
    sine_loop=lambda x: np.sin(np.sin(x)),
)


def _dense(layer: nets.Dense, w: LayerWeights, x: Array) -> Array:
    return x @ w["kernel"] + w.get("bias", 0)


def _conv(layer: nets.Conv, w: LayerWeights, x: Array) -> Array:
    rank = len(layer.window)
    if layer.padding:
        mode: Any = {"zeros": "constant", "reflect": "reflect", "circular": "wrap"}[layer.fill]
        x = np.pad(x, [(0, 0), *[(layer.padding, layer.padding)] * rank, (0, 0)], mode)
    spans = [(size - 1) * layer.dilation + 1 for size in layer.window]
    axes: Any = tuple(range(1, rank + 1))
    strides, dilations = [slice(None, None, layer.stride)] * rank, [slice(None, None, layer.dilation)] * rank
    patches = sliding_window_view(x, spans, axes)[:, *strides, :, *dilations]
    patches = np.moveaxis(patches, rank + 1, -1)
    pairs = zip(np.split(patches, layer.groups, -1), np.split(w["kernel"], layer.groups, -1), strict=True)
    return np.concatenate([np.tensordot(a, kernel, rank + 1) for a, kernel in pairs], -1) + w["bias"]


def _standardise(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON)


def _layer_norm(layer: nets.LayerNorm, w: LayerWeights, x: Array) -> Array:
    return _standardise(x, (-1,)) * w["scale"] + w.get("bias", 0)


def _rms_norm(layer: nets.RMSNorm, w: LayerWeights, x: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * w["scale"]


def _group_norm(layer: nets.GroupNorm, w: LayerWeights, x: Array) -> Array:
    grouped = x.reshape(*x.shape[:-1], layer.groups, -1)
    return _standardise(grouped, (1, 2, 4)).reshape(x.shape) * w["scale"] + w["bias"]


def _batch_norm(layer: nets.BatchNorm, w: LayerWeights, x: Array, training: bool = False) -> Array:
    if training:
        return _standardise(x, tuple(range(x.ndim - 1))) * w["scale"] + w["bias"]
    return (x - w["mean"]) / np.sqrt(w["variance"] + EPSILON) * w["scale"] + w["bias"]


def _embedding(layer: nets.Embedding, w: LayerWeights, ids: Array) -> Array:
    return w["table"][ids] * (ids != layer.padding_id)[..., None]


def _attention(layer: nets.Attention, w: LayerWeights, x: Array) -> Array:
    q, k, v = (
        (x @ w[part] + w[f"{part}_bias"]).reshape(*x.shape[:2], layer.heads, -1).swapaxes(1, 2) for part in "qkv"
    )
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])
    if layer.causal:
        scores = np.where(np.tri(x.shape[1], dtype=bool), scores, -np.inf)
    return (OPS.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape) @ w["o"] + w["o_bias"]


def _recurrent(layer: nets.Recurrent, w: LayerWeights, x: Array) -> Array:
    hidden = cell = np.zeros((len(x), layer.size))
    states = []
    for step in x.swapaxes(0, 1):
        fresh = (step @ w["kernel"] + w["bias"]).reshape(len(x), -1, layer.size).swapaxes(0, 1)
        carried = (hidden @ w["recurrent"] + w["spare_bias"]).reshape(len(x), -1, layer.size).swapaxes(0, 1)
        gates = _sigmoid(fresh + carried)
        if layer.cell == "lstm":
            cell = gates[1] * cell + gates[0] * np.tanh(fresh[2] + carried[2])
            hidden = gates[3] * np.tanh(cell)
        else:
            hidden = (1 - gates[1]) * np.tanh(fresh[2] + gates[0] * carried[2]) + gates[1] * hidden
        states.append(hidden)
    return np.stack(states, 1)


_LAYERS: dict[type, Callable[..., Array]] = {
    nets.Dense: _dense,
    nets.Conv: _conv,
    nets.LayerNorm: _layer_norm,
    nets.RMSNorm: _rms_norm,
    nets.GroupNorm: _group_norm,
    nets.BatchNorm: _batch_norm,
    nets.Embedding: _embedding,
    nets.Attention: _attention,
    nets.Recurrent: _recurrent,
    nets.Dropout: lambda layer, w, x: x,
}


def run(
    net: Net,
    flat: Array,
    inputs: tuple[Array, ...],
    training: bool = False,
    tap: Callable[[str, Array], Array] = lambda name, activation: activation,
) -> Any:
    """The net's output. `tap` sees, and may replace, each layer's activation."""
    weights = net.weights(flat)

    def layer(name: str) -> Any:
        spec, w = net.spec(name), weights[net.owner(name)]
        if isinstance(spec, nets.Weight):
            return w["value"]
        apply = partial(_batch_norm, training=training) if isinstance(spec, nets.BatchNorm) else _LAYERS[type(spec)]
        return lambda x: tap(name, apply(spec, w, x))

    return net.forward(Scope(net, OPS, layer, lambda name: weights[name]["table"]), *inputs)


def loss(name: str | None, output: Any, targets: Any) -> float:
    if name is None:
        return sum(part.sum() for part in (output if isinstance(output, tuple) else (output,)))
    if name == "mse":
        return ((output - targets) ** 2).mean()
    if name == "binary_cross_entropy":
        return (np.log1p(np.exp(output)) - output * targets).mean()
    if targets.dtype.kind == "f":
        return -(_log_softmax(output) * targets).sum(-1).mean()
    kept = targets != -100
    return -np.take_along_axis(_log_softmax(output)[kept], targets[kept][:, None], -1).mean()


def derivative(function: Callable[[Array], Any], at: Array, step: float = 1e-6) -> Array:
    """Central differences, shaped (*output, *input)."""
    shape = np.shape(function(at))
    columns = np.empty((*shape, at.size))
    for index in range(at.size):
        move = np.zeros(at.shape)
        move.flat[index] = step
        columns[..., index] = (function(at + move) - function(at - move)) / (2 * step)
    return columns.reshape((*shape, *at.shape))


def hessian_product(loss: Callable[[Array], float], at: Array, vector: Array) -> Array:
    step = 1e-4
    return derivative(lambda x: (loss(x + step * vector) - loss(x - step * vector)) / (2 * step), at, step)
