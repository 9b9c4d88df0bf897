"""Layers' operators in terms of simple ones, which have derivatives of any order and can be tapped.

A lowering gets the call without outputs, and returns `None` for options that it does not cover.
"""

import math
from collections.abc import Callable

from unigrad_mxnet import namespace as xp
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules import repairs
from unigrad_mxnet.rules.table import Table
from unigrad_mxnet.rules.windows import Geometry, channels_first, fold, sizes, unfold
from unigrad_mxnet.runtime.operators import constant, dtype_of, emit, full_like, op, reshape
from unigrad_mxnet.runtime.session import current, session
from unigrad_mxnet.runtime.tape import Node, Shape
from unigrad_mxnet.runtime.variables import surely_unwanted

Lowering = Callable[[Node], list[Array] | None]
LOWERINGS = Table[Lowering]()
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _along(vector: Array, axis: int, rank: int) -> Array:
    return reshape(vector, [-1 if a == axis % rank else 1 for a in range(rank)])


@LOWERINGS.register("Convolution")
def _convolution(node: Node) -> list[Array] | None:
    if not channels_first(node):
        return None
    x, weight, *bias = node.inputs
    geometry, groups, (count, _, *space) = Geometry.of(node), node.get("num_group", 1), x.shape
    weight = reshape(weight, (groups, weight.shape[0] // groups, -1))
    columns = reshape(unfold(x, geometry), (count, groups, weight.shape[2], -1))
    y = reshape(xp.matmul(weight, columns), (count, -1, *geometry.positions(space)))
    return [y + _along(bias[0], 1, y.ndim) if bias else y]


@LOWERINGS.register("Deconvolution")
def _deconvolution(node: Node) -> list[Array] | None:
    if not channels_first(node):
        return None
    x, weight, *bias = node.inputs
    geometry, groups, (count, channels, *space) = Geometry.of(node), node.get("num_group", 1), x.shape
    extra = sizes(node.get("adj") or (0,) * len(space))
    if any(target := sizes(node.get("target_shape") or ())):
        excess = [(n - 1) * s + d * (k - 1) + 1 - t for n, k, s, d, _, t in zip(space, *geometry, target, strict=True)]
        geometry, extra = geometry._replace(pad=tuple((e + 1) // 2 for e in excess)), tuple(e % 2 for e in excess)
    axes = zip(space, *geometry, extra, strict=True)
    size = tuple((n - 1) * s + d * (k - 1) + 1 - 2 * p + e for n, k, s, d, p, e in axes)
    weight = xp.matrix_transpose(reshape(weight, (groups, channels // groups, -1)))
    columns = xp.matmul(weight, reshape(x, (count, groups, channels // groups, -1)))
    y = fold(reshape(columns, (count, -1, math.prod(space))), size, geometry)
    return [y + _along(bias[0], 1, y.ndim) if bias else y]


@LOWERINGS.register("Pooling")
def _pooling(node: Node) -> list[Array] | None:
    (x,), kind, convention = node.inputs, node.get("pool_type", "max"), node.get("pooling_convention", "valid")
    if kind == "lp" or convention == "same":
        return None
    if not channels_first(node):
        first = xp.permute_dims(x, (0, -1, *range(1, x.ndim - 1)))
        y = op("Pooling", first, **node.attrs | {"layout": None})
        return [xp.permute_dims(y, (0, *range(2, x.ndim), 1))]
    count, channels, *space = x.shape
    if node.get("global_pool", False):
        columns, out = reshape(x, (count * channels, -1, 1)), [1] * len(space)
        inside = area = full_like(x, 1, (1, *columns.shape[1:]))
    else:
        geometry = Geometry.of(node)
        overhang = [0] * len(space)
        if convention == "full":
            overhang = [(k - n - 2 * p) % s for n, k, s, _, p in zip(space, *geometry, strict=True)]

        def windows(images: Array, pad: Shape) -> Array:
            for axis, size in enumerate(overhang, 2):
                zeros = full_like(x, 0, (*images.shape[:axis], size, *images.shape[axis + 1 :]))
                images = xp.concat([images, zeros], axis=axis) if size else images
            return unfold(images, geometry._replace(pad=pad))

        out = geometry.positions(tuple(n + e for n, e in zip(space, overhang, strict=True)))
        columns = windows(reshape(x, (-1, 1, *space)), geometry.pad)
        inside = area = windows(full_like(x, 1, (1, 1, *space)), geometry.pad)
        if kind == "avg" and node.get("count_include_pad") in (None, True):
            padded = [n + 2 * p for n, p in zip(space, geometry.pad, strict=True)]
            area = windows(full_like(x, 1, (1, 1, *padded)), (0,) * len(space))
    if kind == "max":
        best = constant("argmax", constant("broadcast_add", columns, xp.log(inside)), axis=1)
        y = op("pick", columns, best, axis=1)
    else:
        y = xp.sum(columns, axis=1) / (xp.sum(area, axis=1) if kind == "avg" else 1)
    return [reshape(y, (count, channels, *out))]


def _standardise(x: Array, axes: Shape, eps: float) -> Array:
    centred = x - xp.mean(x, axis=axes, keepdims=True)
    return centred * op("rsqrt", xp.mean(op("square", centred), axis=axes, keepdims=True) + eps)


@LOWERINGS.register("BatchNorm", "LayerNorm", "InstanceNorm", "GroupNorm")
def _normalisation(node: Node) -> list[Array] | None:
    if node.get("output_mean_var", False):
        return None
    x, scale, shift, *statistics = node.inputs
    shape, eps = x.shape, node.get("eps", 1e-3 if node.op in ("BatchNorm", "InstanceNorm") else 1e-5)
    if node.op == "GroupNorm":  # It has one scale for each group.
        x = reshape(x, (shape[0], node.get("num_groups", 1), -1))
    rank = x.ndim
    axis = node.get("axis", -1 if node.op == "LayerNorm" else 1) % rank
    x = xp.astype(x, scale.dtype)
    if node.get("use_global_stats", False):
        mean, variance = (constant("_copy", _along(s, axis, rank)) for s in statistics)
        y = (x - mean) * op("rsqrt", variance + eps)
    else:
        others = tuple(a for a in range(rank) if a != axis)
        y = _standardise(x, {"LayerNorm": (axis,), "BatchNorm": others}.get(node.op, others[1:]), eps)
    if not (node.op == "BatchNorm" and node.get("fix_gamma", True)):
        y = y * _along(scale, axis, rank)
    return [xp.astype(reshape(y + _along(shift, axis, rank), shape), node.inputs[0].dtype)]


@LOWERINGS.register("L2Normalization")
def _unit_length(node: Node) -> list[Array]:
    (x,) = node.inputs
    axes = {"instance": range(1, x.ndim), "channel": (1,), "spatial": range(2, x.ndim)}[node.get("mode", "instance")]
    return [x * op("rsqrt", xp.sum(x * x, axis=tuple(axes), keepdims=True) + node.get("eps", 1e-10))]


@LOWERINGS.register("LRN")
def _response_normalisation(node: Node) -> list[Array]:
    (x,), size = node.inputs, node.get("nsize")
    squares = reshape(x * x, (x.shape[0], 1, x.shape[1], -1))
    near = op("Pooling", squares, kernel=(size, 1), pad=(size // 2, 0), pool_type="sum")
    scale = reshape(near, x.shape) * (node.get("alpha", 1e-4) / size) + node.get("knorm", 2)
    return [x * scale ** -node.get("beta", 0.75)]


@LOWERINGS.register("LeakyReLU")
def _leaky(node: Node) -> list[Array] | None:
    if not _leaks_wrongly(node):
        return None
    x, kind = node.inputs[0], node.get("act_type", "leaky")
    if kind == "prelu":
        slope = node.inputs[1]
        return [xp.where(x > 0, x, x * (_along(slope, min(1, x.ndim - 1), x.ndim) if slope.ndim == 1 else slope))]
    if kind == "gelu":
        return [x * (0.5 + 0.5 * op("erf", x / math.sqrt(2)))]
    negative = x if kind == "leaky" else op("expm1", xp.minimum(x, 0))
    if kind == "selu":
        return [xp.where(x > 0, x, negative * _SELU_ALPHA) * _SELU_SCALE]
    return [xp.where(x > 0, x, negative * node.get("slope", 0.25))]


@LOWERINGS.register("softmax_cross_entropy")
def _cross_entropy(node: Node) -> list[Array]:
    logits, labels = node.inputs
    return [-xp.sum(op("pick", op("log_softmax", logits, axis=1), labels, axis=1))]


@LOWERINGS.register("SoftmaxActivation")
def _softmax_activation(node: Node) -> list[Array]:
    (x,) = node.inputs
    rows = x if node.get("mode") == "channel" else reshape(x, (x.shape[0], -1))
    return [reshape(op("softmax", rows, axis=1), x.shape)]


@LOWERINGS.register("_linalg_gemm2")
def _matrix_product(node: Node) -> list[Array] | None:
    if node.get("axis", -2) != -2:
        return None
    flags = node.get("transpose_a", False), node.get("transpose_b", False)
    a, b = (xp.matrix_transpose(x) if flag else x for x, flag in zip(node.inputs, flags, strict=True))
    return [xp.matmul(a, b) * node.get("alpha", 1)]


@LOWERINGS.register("RNN")
def _recurrent(node: Node) -> list[Array] | None:
    projects, clips = node.get("projection_size") is not None, node.get("lstm_state_clip_min") is not None
    if projects or clips or node.get("use_sequence_length"):
        return None
    x, flat, *first = node.inputs
    mode, width, ways = node.get("mode"), node.get("state_size"), 1 + bool(node.get("bidirectional", False))
    gates, cells = width * {"lstm": 4, "gru": 3}.get(mode, 1), node.get("num_layers") * ways
    shapes = [(gates, n) for cell in range(cells) for n in (x.shape[2] if cell < ways else width * ways, width)]
    weights = _unpack(flat, [*shapes, *[(gates,)] * 2 * cells])
    starts, ends, outputs = [_rows(state) for state in first], [], list[Array]()
    for cell in range(cells):
        if cell and cell % ways == 0:
            x, outputs = xp.concat(outputs, axis=2), []
            if node.get("p", 0):
                x = repairs.run("Dropout", [x], {"p": node.get("p"), "mode": "always"})[0]
        w_x, w_h, b_x, b_h = *weights[2 * cell :][:2], *weights[2 * (cells + cell) :][:2]
        order, state, steps = -1 if cell % ways else 1, [start[cell] for start in starts], []
        for step in _rows(_dense(x, w_x, b_x))[::order]:
            state = _step(mode, step, _dense(state[0], w_h, b_h), state)
            steps.append(state[0])
        outputs.append(op("stack", *steps[::order], axis=0))
        ends.append(state)
    last = [op("stack", *states, axis=0) for states in zip(*ends, strict=True)]
    return [xp.concat(outputs, axis=2), *(last if node.get("state_outputs", False) else ())]


def _step(mode: str, from_input: Array, from_state: Array, state: list[Array]) -> list[Array]:
    if mode == "lstm":
        keep, forget, new, show = _columns(op("elemwise_add", from_input, from_state), 4)
        memory = op("sigmoid", forget) * state[1] + op("sigmoid", keep) * op("tanh", new)
        return [op("sigmoid", show) * op("tanh", memory), memory]
    if mode == "gru":
        (reset, update, new), (old_reset, old_update, old) = _columns(from_input, 3), _columns(from_state, 3)
        new = op("tanh", new + op("sigmoid", reset + old_reset) * old)
        return [new + op("sigmoid", update + old_update) * (state[0] - new)]
    return [op(mode.removeprefix("rnn_"), from_input + from_state)]


def _dense(x: Array, weight: Array, bias: Array) -> Array:
    return repairs.run("FullyConnected", [x, weight, bias], {"num_hidden": bias.size, "flatten": False})[0]


def _rows(x: Array) -> list[Array]:
    return emit("SliceChannel", [x], {"num_outputs": x.shape[0], "axis": 0, "squeeze_axis": True})


def _columns(x: Array, count: int) -> list[Array]:
    return emit("SliceChannel", [x], {"num_outputs": count, "axis": 1})


def _unpack(flat: Array, shapes: list[Shape]) -> list[Array]:
    """The weights that Gluon joined, if they are on the tape, as taps must see the parameters themselves."""
    (flat,), counts = current([flat]), list(map(math.prod, shapes))
    joined = next((n for n in reversed(session.tape.nodes if session.tape else []) if n.outputs[0] is flat), None)
    if joined and joined.op == "_rnn_param_concat" and joined.recorded and [x.size for x in joined.inputs] == counts:
        parts = joined.inputs
    else:
        starts = [sum(counts[:i]) for i in range(len(counts))]
        parts = [op("slice_axis", flat, axis=0, begin=s, end=s + n) for s, n in zip(starts, counts, strict=True)]
    return [reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def _leaks_wrongly(node: Node) -> bool:
    """SELU's gradient is scaled twice, PReLU's is wrong in a compiled graph, and float64 is rounded to float32."""
    return node.get("act_type") in ("selu", "prelu") or dtype_of(node.inputs[0]) == "float64"


def _recurs_wrongly(node: Node) -> bool:
    """In float64 the ReLU kind gets a wrong gradient."""
    return dtype_of(node.inputs[0]) == "float64"


def _averages_wrongly(node: Node) -> bool:
    """oneDNN's two passes divide a window that overhangs the image by different areas."""
    ceiling = node.get("pooling_convention") == "full" and not node.get("global_pool", False)
    return ceiling and node.get("pool_type") == "avg"


def _crashes(node: Node) -> bool:
    """oneDNN's gradient of a transposed convolution's kernel fails, and after it every operator of the process."""
    return node.inputs[0].ctx.device_type != "gpu" and not surely_unwanted(node.inputs[1])


_WRONG = {"LeakyReLU": _leaks_wrongly, "RNN": _recurs_wrongly, "Pooling": _averages_wrongly, "Deconvolution": _crashes}
# What every call lowers.
WHERE_WRONG = dict.fromkeys(_WRONG, lambda node: LOWERINGS[node.op](node) if _WRONG[node.op](node) else None)
