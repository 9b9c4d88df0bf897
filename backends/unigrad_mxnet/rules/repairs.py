"""Rewrites the operators whose native gradient is wrong, hides a cut, or depends on the global mode."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules import kinks
from unigrad_mxnet.rules.table import Table
from unigrad_mxnet.runtime.operators import (
    arange,
    cast,
    cut,
    emit,
    full,
    full_like,
    is_float,
    op,
    reduced_axes,
    reshape,
)
from unigrad_mxnet.runtime.session import recording, session, untraced
from unigrad_mxnet.runtime.tape import Attrs, attribute
from unigrad_mxnet.runtime.variables import surely_unwanted, surely_wanted
from unigrad_mxnet.runtime.writes import before_write

Repair = Callable[[str, list[Array], Attrs], list[Array]]
_REPAIRS = Table[Repair]()
_REPAIRS.register(*kinks.EXTREMES)(kinks.extreme)
_REPAIRS.register(*kinks.ABSOLUTES)(kinks.absolute)
_REPAIRS.register("Pooling_v1")(kinks.pooling_v1)
# The optimisers' steps, and Python code that runs out of sight.
_WRITE_TO_OPERANDS = ("_update", "_update_phase1", "reset_arrays", "Custom")

_COMPARISONS = ("equal", "not_equal", "greater", "greater_equal", "lesser", "lesser_equal")
PREDICATES = [
    form.format(name)
    for name in (*_COMPARISONS, "logical_and", "logical_or", "logical_xor")
    for form in ("_{}", "_{}_scalar", "broadcast_{}")
]
_DISTRIBUTIONS = [
    *["uniform", "normal", "gamma", "exponential", "poisson"],
    *["negative_binomial", "generalized_negative_binomial"],
]
# MXNet gives these a gradient of zeros, which would pass for a path.
_CUTS = [
    *PREDICATES,
    *(form.format(name) for name in _DISTRIBUTIONS for form in ("_random_{}_like", "_sample_{}")),
    *["_contrib_allclose", "_histogram", "_ravel_multi_index", "_unravel_index", "_np_ones_like", "_np_zeros_like"],
    *["logical_not", "argmax", "argmin", "argmax_channel", "argsort", "one_hot"],
    *["ones_like", "zeros_like", "shape_array", "size_array"],
    *["_contrib_arange_like", "_contrib_index_array", "_npi_argmax", "_npi_argmin"],
]
# The operands that only give indices, a condition or a shape.
_INDICES = {
    "Embedding": 0,
    "where": 0,
    **dict.fromkeys(["take", "pick", "gather_nd", "softmax_cross_entropy"], 1),
    **dict.fromkeys(["reshape_like", "broadcast_like", "slice_like"], 1),
    **dict.fromkeys(["SequenceMask", "SequenceReverse", "SequenceLast"], 1),
    **dict.fromkeys(["_contrib_boolean_mask", "_contrib_index_copy", "ROIPooling", "_contrib_PSROIPooling"], 1),
    **dict.fromkeys(["LinearRegressionOutput", "LogisticRegressionOutput", "MAERegressionOutput"], 1),
    **dict.fromkeys(["SoftmaxOutput", "SVMOutput"], 1),
}


def run(name: str, inputs: Sequence[Array], attrs: Attrs, out: Any = None) -> list[Array]:
    """What an operator call means inside a unigrad call."""
    if out is not None:
        targets = out if isinstance(out, list | tuple) else [out]
        before_write(targets)
        if name == "_copyto" and not is_float(targets[0]):
            inputs = [cut(inputs[0])]
    if name.endswith(_WRITE_TO_OPERANDS):
        before_write(inputs)
    if name not in _REPAIRS:
        return emit(name, inputs, attrs, out)
    results = _REPAIRS[name](name, list(inputs), attrs)
    if out is not None:
        return [emit("_copyto", [r], {}, target)[0] for r, target in zip(results, targets, strict=False)]
    return results


@_REPAIRS.register(*_CUTS)
def _unrecorded(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    with recording(False):
        return emit(name, inputs, attrs)


@_REPAIRS.register("BlockGrad")
def _block_grad(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    return _unrecorded("_copy", inputs, {})


@_REPAIRS.register("round", "rint", "floor", "ceil", "trunc", "fix")
def _rounding(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Its gradient is a true zero. The native one crashes the process when a sum hands it to two operands."""
    if not mx.autograd.is_recording():
        return emit(name, inputs, attrs)
    return [op("where", full_like(inputs[0], 0), inputs[0], *_unrecorded(name, inputs, attrs))]


@_REPAIRS.register("Cast")
def _cast(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    return (emit if "float" in str(attrs["dtype"]) else _unrecorded)(name, inputs, attrs)


@_REPAIRS.register("topk")
def _topk(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    if attrs.get("ret_typ", "indices") in ("indices", "mask"):
        return _unrecorded(name, inputs, attrs)
    values, *indices = emit(name, inputs, attrs)
    return [values, *map(cut, indices)]


@_REPAIRS.register("_sample_multinomial")
def _multinomial(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Only the log-likelihood has a gradient."""
    samples, *likelihood = (emit if attribute(attrs, "get_prob", False) else _unrecorded)(name, inputs, attrs)
    return [cut(samples), *likelihood]


@_REPAIRS.register(*_INDICES)
def _cut_indices(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    inputs = [cut(x) if position == _INDICES[name] else x for position, x in enumerate(inputs)]
    return emit(name, inputs, {key: value for key, value in attrs.items() if key != "sparse_grad"})


@_REPAIRS.register("SequenceLast")
def _sequence_last(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Without lengths, the native backward pass reads them all the same, and may crash the process."""
    if attribute(attrs, "use_sequence_length", False):
        return _cut_indices(name, inputs, attrs)
    x, axis = inputs[0], attribute(attrs, "axis", 0)
    last = op("slice_axis", x, axis=axis, begin=x.shape[axis] - 1, end=x.shape[axis])
    return [reshape(last, x.shape[:axis] + x.shape[axis + 1 :])]


@_REPAIRS.register("gather_nd")
def _gather(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Only its forward pass counts a negative index from the end. The backward pass writes outside the array."""
    x, indices = inputs
    if mx.autograd.is_recording() and indices.size:
        with recording(False):
            indices, one_each = cast(indices, "float64"), (1,) * indices.ndim
            sizes = [full_like(indices, size, one_each) for size in x.shape[: indices.shape[0]]]
            shift = op("broadcast_mul", op("_lesser_scalar", indices, scalar=0), op("Concat", *sizes, dim=0))
            indices = op("elemwise_add", indices, shift)
    return _cut_indices(name, [x, indices], attrs)


@_REPAIRS.register("scatter_nd")
def _scatter(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Of the values at a repeated index it keeps one, yet gives each of them the gradient."""
    x, indices = inputs[0], cut(inputs[1])
    if not (mx.autograd.is_recording() and x.size):
        return emit(name, [x, indices], attrs)
    shape, (axes, *places) = attribute(attrs, "shape", ()), indices.shape
    with recording(False):
        numbers = reshape(arange(math.prod(places), x.ctx), places)
        kept = op("gather_nd", op(name, numbers, indices, shape=shape[:axes]), indices)
        kept = reshape(op("_equal", kept, numbers), (*places, *(1,) * (x.ndim - len(places))))
        kept = op("broadcast_to", cast(kept, "float32"), shape=x.shape)
    return [op(private.SCATTER_ADD, op("where", kept, x, full_like(x, 0)), indices, shape=shape)]


@_REPAIRS.register("FullyConnected")
def _dense(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """The native backward pass leaves the bias's gradient unwritten unless it computes the weight's too."""
    if len(inputs) == 3 and not surely_wanted(inputs[1]) and not surely_unwanted(inputs[2]):
        product = op(name, *inputs[:2], **attrs | {"no_bias": True})
        return [op("broadcast_add", product, reshape(inputs[2], (-1,)))]
    return emit(name, inputs, attrs)


@_REPAIRS.register("sort")
def _sort(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Its backward pass knows no default for the axis."""
    return emit(name, inputs, {"axis": -1} | attrs)


class _Recomputed(mx.autograd.Function):  # type: ignore[name-defined]
    """Runs the operator again for each backward pass."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Array) -> Any:
        self.save_for_backward(x)
        return emit(self.name, [x], {})

    def backward(self, *cotangents: Array) -> Array:
        x = self.saved_tensors[0].detach()
        x.attach_grad()
        with mx.autograd.record():
            outputs = emit(self.name, [x], {})
        return mx.autograd.grad(outputs, [x], cotangents)[0]


@_REPAIRS.register("_linalg_det", "_linalg_slogdet")
def _determinant(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Its backward pass overwrites the factorisation, so a second one would be wrong."""
    if session.keeps_history or not mx.autograd.is_recording():
        return emit(name, inputs, attrs)
    return _Recomputed(name)(*inputs)


@_REPAIRS.register("batch_take")
def _batch_take(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """It has no backward pass."""
    x, indices = inputs
    return run("pick", [reshape(x, (indices.size, -1)), reshape(indices, (-1,))], {"axis": 1})


@_REPAIRS.register("Dropout")
def _dropout(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """As a product with a mask, which no mode of the backward pass can get wrong."""
    (x,) = inputs
    if not (mx.autograd.is_training() or attrs.get("mode") == "always") or attribute(attrs, "p", 0.5) == 0:
        return [op("_copy", x)]
    (mask,) = _unrecorded(name, [full_like(x, 1)], attrs)
    return [op("elemwise_mul", x, mask)]


@_REPAIRS.register("RNN")
def _recurrent(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    drops = mx.autograd.is_training() and attribute(attrs, "p", 0) and _has_dropout(inputs[0].ctx, inputs[0].dtype)
    return emit(name, inputs, attrs if drops else attrs | {"p": 0})


@functools.cache
def _has_dropout(ctx: Any, dtype: Any) -> bool:
    """oneDNN's RNN ignores its dropout rate, and a lowering has to be the same function."""
    with untraced(), mx.autograd.pause(train_mode=True):
        inputs = [full(shape, 1, dtype, ctx) for shape in ((1, 1, 1), (8,), (2, 1, 1))]
        attrs = {"mode": "rnn_relu", "state_size": 1, "num_layers": 2}
        plain, dropped = (private.invoke("RNN", inputs, attrs | {"p": p})[0].asscalar() for p in (0, 0.5))
    return bool(plain != dropped)


@_REPAIRS.register("LeakyReLU")
def _leaky(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    if attrs.get("act_type") != "rrelu":
        return emit(name, inputs, attrs)
    (x,) = inputs
    low, high = attribute(attrs, "lower_bound", 0.125), attribute(attrs, "upper_bound", 0.334)
    if not mx.autograd.is_training():
        return [op(name, x, act_type="leaky", slope=(low + high) / 2), full_like(x, 0)]
    (slope,) = _unrecorded("_random_uniform_like", [full_like(x, 0)], {"low": low, "high": high})
    (positive,) = _unrecorded("_greater_scalar", [x], {"scalar": 0})
    return [op("where", positive, x, op("elemwise_mul", x, slope)), slope]


@_REPAIRS.register("BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm", "_contrib_BatchNormWithReLU")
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


@_REPAIRS.register("prod")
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


@_REPAIRS.register("_image_flip_left_right", "_image_flip_top_bottom")
def _flip_image(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Its native gradient is that of a copy."""
    return emit("reverse", inputs, {"axis": 1 if name.endswith("right") else 0})


@_REPAIRS.register("_image_to_tensor")
def _image_to_tensor(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Likewise."""
    (x,) = inputs
    axes = (2, 0, 1) if x.ndim == 3 else (0, 3, 1, 2)
    return [op("_div_scalar", op("transpose", cast(x, "float32"), axes=axes), scalar=255)]


@_REPAIRS.register("_npi_where_lscalar", "_npi_where_rscalar")
def _where_scalar(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """The native gradient goes to the elements that were not chosen."""
    condition, x = inputs
    branches = [full_like(x, attribute(attrs, "scalar")).as_np_ndarray(), x]
    return emit("_npi_where", [condition, *branches[:: 1 if name.endswith("lscalar") else -1]], {})


@_REPAIRS.register("_npi_var", "_npi_std")
def _spread(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """The native gradient is zero."""
    if not is_float(inputs[0]):
        return emit(name, inputs, attrs)
    x, axes = inputs[0].as_np_ndarray(), reduced_axes(attrs, inputs[0].ndim)
    squares = mx.np.square(x - x.mean(axes, keepdims=True))
    count = math.prod(x.shape[a] for a in axes) - attribute(attrs, "ddof", 0)
    variance = squares.sum(axes, keepdims=bool(attribute(attrs, "keepdims", False))) / count
    return [cast(variance if name == "_npi_var" else mx.np.sqrt(variance), attribute(attrs, "dtype") or x.dtype)]


@_REPAIRS.register("_np_atleast_1d", "_np_atleast_2d", "_np_atleast_3d")
def _at_least(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Likewise."""
    return [reshape(x, y.shape) for x, y in zip(inputs, _unrecorded(name, inputs, attrs), strict=True)]
