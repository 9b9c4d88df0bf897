"""How each operator runs on all samples at once.

A batched array has any shape that lists the samples' elements one sample after another, so reshapes cost
nothing. Most rules fold the samples into axis 0, which gives a layer the very call that a plain batch gives it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unigrad.errors import Defeated
from unigrad_mxnet import namespace as xp
from unigrad_mxnet import private
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules.derivatives import BINARY, SLOPES, as_matrices
from unigrad_mxnet.rules.repairs import PREDICATES
from unigrad_mxnet.rules.table import Table
from unigrad_mxnet.runtime.operators import RESHAPES, arange, cast, cut, emit, op, permutation, reduced_axes, reshape
from unigrad_mxnet.runtime.session import recording
from unigrad_mxnet.runtime.tape import Node, Shape


@dataclass
class Site:
    """One node of a one-sample trace, with the batched form of each input: `None` if the samples share it."""

    node: Node
    batched: list[Array | None]
    size: int

    def shape(self, position: int) -> Shape:
        return self.node.inputs[position].shape

    def shares(self, *positions: int) -> bool:
        return all(self.batched[p] is None for p in positions if p < len(self.batched))

    def shares_all_but_first(self) -> bool:
        return self.shares(*range(1, len(self.batched)))

    def view(self, position: int, shape: Shape) -> Array:
        """One copy for each sample, in this shape."""
        array = self.batched[position]
        if array is None:
            array = self.node.inputs[position]
            array = xp.broadcast_to(reshape(array, (1, -1)), (self.size, array.size))
        return reshape(array, shape)

    def stacked(self, position: int) -> Array:
        return self.view(position, (self.size, *self.shape(position)))

    def folded(self, position: int) -> Array:
        first, *rest = self.shape(position)
        return self.view(position, (self.size * first, *rest))

    def emit(self, *inputs: Array, **changes: Any) -> list[Array]:
        """The node's operator, on these and then on the remaining shared inputs."""
        return emit(self.node.op, [*inputs, *self.node.inputs[len(inputs) :]], self.node.attrs | changes)


# `None` sends the operator, alone, through a loop over the samples.
Rule = Callable[[Site], list[Array] | None]
_BATCHING = Table[Rule]()


def run_batched(site: Site) -> list[Array]:
    node = site.node
    if node.op in ("mark", "backward"):
        raise Defeated("the model runs a native backward pass for each sample")
    if node.op == "BlockGrad":
        return [cut(site.batched[0])]
    with recording(node.recorded):
        outputs = _BATCHING[node.op](site) if node.op in _BATCHING else None
        outputs = outputs or _loop(site)
    if [y.size for y in outputs] != [y.size * site.size for y in node.outputs]:
        raise Defeated(f"the result of {node.op} differs in size between samples")
    return outputs


def _loop(site: Site) -> list[Array]:
    node, operands = site.node, []
    for x, batched in zip(node.inputs, site.batched, strict=True):
        if batched is None:
            operands.append([x] * site.size)
        else:
            folded = reshape(batched, (-1, *x.shape[1:]))
            operands.append(emit("SliceChannel", [folded], {"num_outputs": site.size, "axis": 0}))
    results = [emit(node.op, [rows[i] for rows in operands], node.attrs) for i in range(site.size)]
    return [op("Concat", *parts, dim=0) for parts in zip(*results, strict=True)]


@_BATCHING.register(*RESHAPES)
def _reshape(site: Site) -> list[Array]:
    return [site.batched[0]] if site.node.recorded else [op("_copy", site.batched[0])]


@_BATCHING.register(
    *SLOPES,
    *(name for name in PREDICATES if name.endswith("_scalar")),
    *["LeakyReLU", "Activation", "Cast", "amp_cast", "logical_not", "gamma", "gammaln", "_rmod_scalar"],
    *["one_hot", "Embedding"],
)
def _elementwise(site: Site) -> list[Array] | None:
    return site.emit(site.batched[0]) if site.shares_all_but_first() else None


@_BATCHING.register(*BINARY, *(name for name in PREDICATES if not name.endswith("_scalar")))
def _binary(site: Site) -> list[Array]:
    out, name = site.node.outputs[0].shape, site.node.op
    a, b = site.batched
    if a is not None and b is not None and site.shape(0) == site.shape(1):
        return site.emit(a, reshape(b, a.shape))
    operands = []
    for position, array in enumerate(site.batched):
        shape = (1,) * (len(out) - len(site.shape(position))) + site.shape(position)
        shape = shape[1:] if out[0] == 1 else shape
        shared = site.node.inputs[position]
        operands.append(reshape(shared, (1, *shape)) if array is None else reshape(array, (site.size, *shape)))
    return [op("broadcast_" + name.removeprefix("broadcast").removeprefix("elemwise")[1:], *operands)]


@_BATCHING.register("where", "add_n")
def _same_shapes(site: Site) -> list[Array] | None:
    positions = range(len(site.batched))
    return site.emit(*map(site.folded, positions)) if len(set(map(site.shape, positions))) == 1 else None


@_BATCHING.register(
    *["Convolution", "Deconvolution", "Pooling", "InstanceNorm", "GroupNorm", "LRN", "L2Normalization"],
    *["SoftmaxActivation", "Pad", "UpSampling", "im2col", "col2im", "depth_to_space", "space_to_depth"],
    *["_contrib_AdaptiveAvgPooling2D", "_contrib_BilinearResize2D", "_contrib_div_sqrt_dim"],
)
def _layer(site: Site) -> list[Array] | None:
    return site.emit(site.folded(0)) if site.shares_all_but_first() and len(site.shape(0)) > 1 else None


@_BATCHING.register("LayerNorm", "BatchNorm")
def _normalisation(site: Site) -> list[Array] | None:
    node, rank = site.node, len(site.shape(0))
    if not site.shares_all_but_first() or node.get("output_mean_var", False):
        return None
    if node.op == "BatchNorm" and not node.get("use_global_stats", False):
        return None
    axis = node.get("axis", -1 if node.op == "LayerNorm" else 1) % rank
    return site.emit(site.folded(0)) if axis else site.emit(site.stacked(0), axis=1)


@_BATCHING.register("FullyConnected")
def _dense(site: Site) -> list[Array]:
    outputs, inputs = site.shape(1)
    if site.shares(1, 2):
        return site.emit(site.folded(0) if len(site.shape(0)) > 1 else site.view(0, (-1, inputs)))
    if site.shares(1):
        y = op("FullyConnected", site.view(0, (-1, inputs)), site.node.inputs[1], num_hidden=outputs, no_bias=True)
    else:
        y = _batch_dot(site.view(0, (site.size, -1, inputs)), site.stacked(1), False, True)
    y = reshape(y, (site.size, -1, outputs))
    return [y + site.view(2, (site.size, 1, outputs)) if len(site.batched) == 3 else y]


def _batch_dot(a: Array, b: Array, left: bool, right: bool) -> Array:
    return op("batch_dot", a, b, transpose_a=left, transpose_b=right)


@_BATCHING.register("dot", "batch_dot")
def _product(site: Site) -> list[Array]:
    node, (a, b) = site.node, as_matrices(site.node)
    left, right = bool(node.get("transpose_a", False)), bool(node.get("transpose_b", False))
    if node.op == "dot" and site.shares(1):
        rows = xp.matrix_transpose(site.view(0, (-1, *a))) if left else site.batched[0]
        return [op("dot", reshape(rows, (-1, a[0 if left else 1])), reshape(node.inputs[1], b), transpose_b=right)]
    if node.op == "dot" and site.shares(0):  # As the transposed product, which needs no copies of the left operand.
        columns = site.batched[1] if right else xp.matrix_transpose(site.view(1, (-1, *b)))
        y = op("dot", reshape(columns, (-1, b[1 if right else 0])), reshape(node.inputs[0], a), transpose_b=not left)
        return [xp.matrix_transpose(reshape(y, (site.size, b[0 if right else 1], -1)))]
    return [_batch_dot(site.view(0, (-1, *a[-2:])), site.view(1, (-1, *b[-2:])), left, right)]


@_BATCHING.register("_linalg_gemm2", "_linalg_inverse", "_linalg_potrf")
def _matrices(site: Site) -> list[Array] | None:
    return site.emit(*map(site.stacked, range(len(site.batched)))) if site.node.get("axis", -2) == -2 else None


@_BATCHING.register("RNN")
def _recurrent(site: Site) -> list[Array] | None:
    """Its batch axis is the second."""
    if not site.shares(1) or site.node.get("use_sequence_length", False):
        return None

    def inward(position: int) -> Array:
        steps, _, width = site.shape(position)
        return reshape(xp.permute_dims(site.stacked(position), (1, 0, 2, 3)), (steps, -1, width))

    outputs = site.emit(inward(0), site.node.inputs[1], *map(inward, range(2, len(site.batched))))
    return [xp.permute_dims(reshape(y, (y.shape[0], site.size, -1)), (1, 0, 2)) for y in outputs]


# Operator -> its axis attribute and the default.
_ALONG: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(["softmax", "softmin", "log_softmax", "pick", "sort", "argsort", "topk"], ("axis", -1)),
    **dict.fromkeys(["slice_axis", "argmax", "argmin", "repeat", "reverse"], ("axis", None)),
    **dict.fromkeys(["SliceChannel", "_split_v2"], ("axis", 1)),
    **dict.fromkeys(["Concat", "_rnn_param_concat"], ("dim", 1)),
    "stack": ("axis", 0),
}


@_BATCHING.register(*_ALONG)
def _along_axis(site: Site) -> list[Array] | None:
    node, positions = site.node, range(len(site.batched))
    key, default = _ALONG[node.op]
    axis = node.get(key, default)
    if not isinstance(axis, int | np.integer) or (node.op == "_rnn_param_concat" and axis):
        return None
    axis = int(axis) % (len(site.shape(0)) + (node.op == "stack"))
    if node.op == "_rnn_param_concat":
        return [op("Concat", *map(site.stacked, positions), dim=1)]
    if axis:
        return site.emit(*map(site.folded, positions), **{key: axis})
    return site.emit(*map(site.stacked, positions), **{key: 1})


@_BATCHING.register("sum", "mean", "max", "min", "nansum", "norm")
def _reduction(site: Site) -> list[Array] | None:
    node, shape = site.node, site.shape(0)
    axes = reduced_axes(node.attrs, len(shape))
    if node.op == "norm" and len(axes) > 1:
        return site.emit(site.view(0, (site.size, -1)), axis=1) if len(axes) == len(shape) else None
    x, axes = (site.stacked(0), tuple(a + 1 for a in axes)) if 0 in axes else (site.folded(0), axes)
    if node.op in ("sum", "mean") and xp.is_float(x):
        return [getattr(xp, node.op)(x, axis=axes)]
    if not axes:
        return None
    return emit(node.op, [x], {k: v for k, v in node.attrs.items() if k != "exclude"} | {"axis": axes})


@_BATCHING.register("transpose", "SwapAxis")
def _transpose(site: Site) -> list[Array]:
    return [xp.permute_dims(site.stacked(0), (0, *(axis + 1 for axis in permutation(site.node))))]


@_BATCHING.register("broadcast_to", "broadcast_axis", "broadcast_like")
def _broadcast(site: Site) -> list[Array]:
    return [xp.broadcast_to(site.stacked(0), (site.size, *site.node.outputs[0].shape))]


@_BATCHING.register("slice", "slice_like")
def _slice(site: Site) -> list[Array]:
    node = site.node
    if node.op == "slice_like":
        end = node.outputs[0].shape
        return [op("slice", site.stacked(0), begin=(None,) * (len(end) + 1), end=(None, *end))]
    bounds = {key: node.get(key, ()) for key in ("begin", "end", "step")}
    bounds = {key: (value,) if isinstance(value, int) else tuple(value) for key, value in bounds.items()}
    return site.emit(site.stacked(0), **{key: (None, *value) for key, value in bounds.items() if value})


@_BATCHING.register("tile")
def _tile(site: Site) -> list[Array]:
    out, shape = site.node.outputs[0].shape, site.shape(0)
    shape = (1,) * (len(out) - len(shape)) + shape
    spread = site.view(0, (site.size, *(n for size in shape for n in (1, size))))
    return [xp.broadcast_to(spread, (site.size, *(n for o, s in zip(out, shape, strict=True) for n in (o // s, s))))]


@_BATCHING.register("take")
def _take(site: Site) -> list[Array] | None:
    axis = site.node.get("axis", 0) % len(site.shape(0))
    if site.shares(1):
        return site.emit(site.stacked(0), axis=axis + 1)
    return site.emit(site.node.inputs[0], site.batched[1]) if site.shares(0) and axis == 0 else None


@_BATCHING.register("gather_nd", private.SCATTER_ADD)
def _indexed(site: Site) -> list[Array]:
    """The sample's number becomes the first index."""
    node, (depth, *places) = site.node, site.shape(1)
    count = math.prod(places)
    indices = xp.permute_dims(cast(site.view(1, (site.size, depth, count)), "int32"), (1, 0, 2))
    samples = xp.broadcast_to(reshape(arange(site.size, indices.ctx), (1, -1, 1)), (1, site.size, count))
    indices = xp.concat([samples, indices])
    if node.op == "gather_nd":
        return site.emit(site.stacked(0), indices)
    out = node.outputs[0].shape
    return site.emit(site.view(0, (site.size, count, *out[depth:])), indices, shape=(site.size, *out))


@_BATCHING.register("Dropout")
def _mask(site: Site) -> list[Array]:
    axes = np.ravel(site.node.get("axes") or ()).astype(int) % len(site.shape(0))
    return site.emit(site.stacked(0), axes=tuple((axes + 1).tolist())) if len(axes) else site.emit(site.folded(0))


@_BATCHING.register(
    "_random_normal", "_random_uniform", "_random_randint", "_random_normal_like", "_random_uniform_like"
)
def _draw(site: Site) -> list[Array]:
    return site.emit(site.folded(0)) if site.batched else site.emit(shape=(site.size, site.node.outputs[0].size))
