"""Rewrites the operators whose native gradient is wrong, hides a cut, or depends on the global mode."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from unigrad_mxnet.operators import cut, emit, full_like, is_float, op, reduced_axes, reshape
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.tape import Attrs, attribute, recording, session
from unigrad_mxnet.variables import surely_unwanted, surely_wanted

Repair = Callable[[str, list[Array], Attrs], list[Array]]
_REPAIRS: dict[str, Repair] = {}

_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal")
PREDICATES = [
    form.format(name)
    for name in (*_COMPARISONS, "logical_and", "logical_or", "logical_xor")
    for form in ("_{}", "_{}_scalar", "broadcast_{}")
]
# MXNet gives these a gradient of zeros, which would pass for a path.
_CUTS = [
    *PREDICATES,
    *[
        "logical_not",
        "argmax",
        "argmin",
        "argmax_channel",
        "argsort",
        "one_hot",
        "ones_like",
        "zeros_like",
        "shape_array",
        "size_array",
    ],
    *["_contrib_arange_like", "_contrib_index_array", "_npi_argmax", "_npi_argmin"],
]
# The operands that only give indices, a condition or a shape.
_INDICES = {
    "Embedding": 0,
    "where": 0,
    **dict.fromkeys(["take", "pick", "batch_take", "gather_nd", "scatter_nd", "softmax_cross_entropy"], 1),
    **dict.fromkeys(
        ["reshape_like", "broadcast_like", "slice_like", "SequenceMask", "SequenceLast", "SequenceReverse"], 1
    ),
}


def run(name: str, inputs: Sequence[Array], attrs: Attrs, out: Any = None) -> list[Array]:
    """What an operator call means inside a unigrad call."""
    if out is not None:
        targets = out if isinstance(out, list | tuple) else [out]
        for forward in session.passes:
            forward.before_write(targets)
        if name == "_copyto" and not is_float(targets[0]):
            inputs = [cut(inputs[0])]
    if name not in _REPAIRS:
        return emit(name, inputs, attrs, out)
    results = _REPAIRS[name](name, list(inputs), attrs)
    if out is not None:
        return [emit("_copyto", [r], {}, target)[0] for r, target in zip(results, targets, strict=False)]
    return results


def _repairs(*names: str) -> Callable[[Repair], Repair]:
    def register(repair: Repair) -> Repair:
        _REPAIRS.update(dict.fromkeys(names, repair))
        return repair

    return register


@_repairs(*_CUTS)
def _unrecorded(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    with recording(False):
        return emit(name, inputs, attrs)


@_repairs("BlockGrad")
def _block_grad(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    return _unrecorded("_copy", inputs, {})


@_repairs("Cast")
def _cast(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    return (emit if "float" in str(attrs["dtype"]) else _unrecorded)(name, inputs, attrs)


@_repairs("topk")
def _topk(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    if attrs.get("ret_typ", "indices") in ("indices", "mask"):
        return _unrecorded(name, inputs, attrs)
    values, *indices = emit(name, inputs, attrs)
    return [values, *map(cut, indices)]


@_repairs(*_INDICES)
def _cut_indices(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    inputs = [cut(x) if position == _INDICES[name] else x for position, x in enumerate(inputs)]
    return emit(name, inputs, {key: value for key, value in attrs.items() if key != "sparse_grad"})


@_repairs("FullyConnected")
def _dense(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """The native backward pass leaves the bias's gradient unwritten unless it computes the weight's too."""
    if len(inputs) == 3 and not surely_wanted(inputs[1]) and not surely_unwanted(inputs[2]):
        product = op(name, *inputs[:2], **attrs | {"no_bias": True})
        return [op("broadcast_add", product, reshape(inputs[2], (-1,)))]
    return emit(name, inputs, attrs)


@_repairs("sort")
def _sort(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Its backward pass knows no default for the axis."""
    return emit(name, inputs, {"axis": -1} | attrs)


@_repairs("batch_take")
def _batch_take(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """It has no backward pass."""
    x, indices = inputs
    return run("pick", [reshape(x, (indices.size, -1)), reshape(indices, (-1,))], {"axis": 1})


@_repairs("Dropout")
def _dropout(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """As a product with a mask, which no mode of the backward pass can get wrong."""
    (x,) = inputs
    if not (mx.autograd.is_training() or attrs.get("mode") == "always") or attribute(attrs, "p", 0.5) == 0:
        return [op("_copy", x)]
    (mask,) = _unrecorded(name, [full_like(x, 1)], attrs)
    return [op("elemwise_mul", x, mask)]


@_repairs("RNN")
def _recurrent(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    return emit(name, inputs, attrs if mx.autograd.is_training() else attrs | {"p": 0})


@_repairs("LeakyReLU")
def _leaky(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    if attrs.get("act_type") != "rrelu":
        return emit(name, inputs, attrs)
    (x,) = inputs
    low, high = attribute(attrs, "lower_bound", 0.125), attribute(attrs, "upper_bound", 0.334)
    if not mx.autograd.is_training():
        return [op(name, x, act_type="leaky", slope=(low + high) / 2)]
    (slope,) = _unrecorded("_random_uniform_like", [full_like(x, 0)], {"low": low, "high": high})
    (positive,) = _unrecorded("_greater_scalar", [x], {"scalar": 0})
    return [op("where", positive, x, op("elemwise_mul", x, slope))]


@_repairs("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
def _batch_norm(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Natively each backward pass moves the running statistics. Here the model's pass is told, once."""
    if name == "_contrib_BatchNormWithReLU":
        y, *rest = _batch_norm("BatchNorm", inputs, attrs)
        return [op("relu", y), *rest]
    x, scale, shift, mean, variance = inputs
    running = attribute(attrs, "use_global_stats", False) or not mx.autograd.is_training()
    if running or attribute(attrs, "ndev", 1) == 1:
        name, attrs = "BatchNorm", {key: value for key, value in attrs.items() if key not in ("ndev", "key")}
    if running:
        return emit(name, inputs, attrs | {"use_global_stats": True})
    for forward in session.passes:
        forward.on_batch_statistics(x, mean, variance, attrs)
    return emit(name, [x, scale, shift, full_like(mean, 0), full_like(variance, 1)], attrs)


@_repairs("prod")
def _product(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """By pairs: the native rule divides the product by each factor, which fails at zero."""
    (x,) = inputs
    shape = x.shape
    axes = reduced_axes(attrs, len(shape))
    kept = [a for a in range(len(shape)) if a not in axes]
    rows = reshape(op("transpose", x, axes=(*axes, *kept)), (math.prod(shape[a] for a in axes), -1))
    while (count := rows.shape[0]) > 1:
        if count % 2:
            rows = op("Concat", rows, full_like(x, 1, (1, rows.shape[1])), dim=0)
        rows = op("elemwise_mul", *emit("SliceChannel", [rows], {"num_outputs": 2, "axis": 0}))
    if attribute(attrs, "keepdims", False):
        return [reshape(rows, [1 if a in axes else size for a, size in enumerate(shape)])]
    return [reshape(rows, [shape[a] for a in kept])]
