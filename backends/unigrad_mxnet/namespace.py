"""A subset of the array API standard for NDArrays.

An NDArray has no shape `()` and no booleans: a scalar has the shape `(1,)`, and a truth value is 0 or 1.
"""

import builtins
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unigrad_mxnet.private import Array, NDArray, mx
from unigrad_mxnet.rules import repairs
from unigrad_mxnet.runtime.operators import cast, constant, dtype_name, dtype_of, full, full_like, is_float, op, reshape

Axis = int | tuple[int, ...] | None
float32, float64, int32 = np.float32, np.float64, np.int32
_BLAS_REDUCTION = 1 << 12  # Elements from which a product with ones beats `sum`.


def asarray(value: Any, /, *, dtype: Any = None, device: Any = None) -> Array:
    if isinstance(value, NDArray):
        value = value if device is None else value.as_in_context(device)
        return value if dtype is None else cast(value, dtype)
    host = np.asarray(value)
    if dtype is None:
        dtype = float32 if host.dtype == float64 and not isinstance(value, np.ndarray | np.generic) else host.dtype
    if host.size == 0:
        return full(host.shape, 0, dtype, device)
    if mx.util.is_np_array():
        return mx.np.array(host, dtype=dtype, ctx=device)
    return mx.nd.array(np.atleast_1d(host), ctx=device, dtype=dtype)


def astype(x: Array, dtype: Any, /) -> Array:
    return cast(x, dtype)


def zeros(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 0, dtype or float32, device)


def ones(shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
    return full(shape, 1, dtype or float32, device)


def zeros_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full(x.shape, 0, dtype or x.dtype, device or x.ctx)


def ones_like(x: Array, /, *, dtype: Any = None, device: Any = None) -> Array:
    return full(x.shape, 1, dtype or x.dtype, device or x.ctx)


def arange(
    start: float, /, stop: float | None = None, step: float = 1, *, dtype: Any = None, device: Any = None
) -> Array:
    values = np.arange(start, stop, step) if stop is not None else np.arange(0, start, step)
    return asarray(values, dtype=dtype or (int32 if values.dtype.kind == "i" else float32), device=device)


def eye(n: int, m: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None) -> Array:
    if n == 0 or m == 0:
        return zeros((n, n if m is None else m), dtype=dtype, device=device)
    return constant("_eye", N=n, M=m or n, k=k, dtype=dtype_name(dtype or float32), ctx=device or mx.current_context())


# Element by element


def _unary(name: str) -> Callable[[Array], Array]:
    return lambda x: op(name, x) if x.size else x


abs, cos, exp, log, log1p = map(_unary, ("abs", "cos", "exp", "log", "log1p"))
sign, sin, sqrt, tanh = map(_unary, ("sign", "sin", "sqrt", "tanh"))


def real(x: Array, /) -> Array:
    return x


conj = real


def _alike(*values: Any) -> list[Array]:
    """Arrays of one dtype, from arrays and Python numbers."""
    arrays = [v for v in values if isinstance(v, NDArray)]
    dtypes = [dtype_of(a) for a in arrays if is_float(a)]
    if not dtypes and builtins.any(isinstance(v, float) for v in values):
        dtypes = ["float32"]
    dtype = np.result_type(*(dtypes or map(dtype_of, arrays)))
    return [cast(v, dtype) if isinstance(v, NDArray) else full((1,), float(v), dtype, arrays[0].ctx) for v in values]


def _binary(name: str) -> Callable[[Any, Any], Array]:
    def apply(a: Any, b: Any, /) -> Array:
        a, b = _alike(a, b)
        if not (a.size and b.size):
            return full_like(a, 0, np.broadcast_shapes(a.shape, b.shape))
        return repairs.run(f"broadcast_{name}", [a, b], {})[0]

    return apply


maximum, minimum, equal, not_equal = map(_binary, ("maximum", "minimum", "equal", "not_equal"))
less, greater_equal, logical_and, logical_or = map(_binary, ("lesser", "greater_equal", "logical_and", "logical_or"))


def logical_not(x: Array, /) -> Array:
    return equal(x, 0)


def isfinite(x: Array, /) -> Array:
    return less(abs(x), math.inf)


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    if isinstance(min, int | float) and isinstance(max, int | float) and dtype_of(x) == "float32" and x.size:
        return op("clip", x, a_min=min, a_max=max)  # Its bounds are float32.
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def where(condition: Array, a: Any, b: Any, /) -> Array:
    if not isinstance(a, NDArray) and not isinstance(b, NDArray):
        a = full((1,), a, float32 if isinstance(a + b, float) else int32, condition.ctx)
    a, b = _alike(a, b)
    shape = np.broadcast_shapes(condition.shape, a.shape, b.shape)
    if 0 in shape:
        return full_like(a, 0, shape)
    condition = cast(condition, int32) if dtype_of(condition) == "bool" else condition
    return repairs.run("where", [broadcast_to(x, shape) for x in (condition, a, b)], {})[0]


# Shapes


def broadcast_to(x: Array, /, shape: Sequence[int]) -> Array:
    shape, old = tuple(map(int, shape)), x.shape
    if 0 in shape:
        return full_like(x, 0, shape)
    if math.prod(shape) == math.prod(old):
        return reshape(x, shape)
    # Neighbouring axes that are both kept or both repeated count as one: MXNet takes at most five.
    small: list[int] = []
    large: list[int] = []
    for have, want in zip((1,) * (len(shape) - len(old)) + old, shape, strict=True):
        if have not in (1, want):
            raise ValueError(f"An array of shape {old} cannot be broadcast to {shape}.")
        if small and (want == 1 or (small[-1] == large[-1]) == (have == want)):
            small[-1], large[-1] = small[-1] * have, large[-1] * want
        else:
            small, large = [*small, have], [*large, want]
    return reshape(op("broadcast_to", reshape(x, small), shape=tuple(large)), shape)


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    old = x.shape
    axes = [axis % len(old) for axis in axes]
    shape = [old[axis] for axis in axes]
    # Axes that stay neighbours move as one, and those of size 1 need not move: MXNet takes at most six.
    moving = [axis for axis in axes if old[axis] != 1]
    order = sorted(moving)
    runs: list[list[int]] = []
    for axis in moving:
        if runs and order.index(axis) == order.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    if len(runs) <= 1 or 0 in old:
        return reshape(x, shape)
    stored = sorted(runs)
    x = reshape(x, [math.prod(old[axis] for axis in run) for run in stored])
    return reshape(op("transpose", x, axes=tuple(map(stored.index, runs))), shape)


def matrix_transpose(x: Array, /) -> Array:
    return permute_dims(x, (*range(x.ndim - 2), -1, -2))


def concat(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    arrays = _alike(*arrays)
    shape = list(arrays[0].shape)
    axis %= len(shape)
    shape[axis] = builtins.sum(a.shape[axis] for a in arrays)
    if 0 in shape:
        return full_like(arrays[0], 0, shape)
    # As matrices, where each row is one copy.
    rows = [reshape(a, (math.prod(shape[:axis]), -1)) for a in arrays if a.size]
    return reshape(op("Concat", *rows, dim=1), shape)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    shape = list(arrays[0].shape)
    axis %= len(shape) + 1
    return concat([reshape(a, (*shape[:axis], 1, *shape[axis:])) for a in arrays], axis=axis)


def take(x: Array, indices: Array, /, *, axis: int = 0) -> Array:
    axis %= x.ndim
    if not (x.size and indices.size):
        return full_like(x, 0, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return repairs.run("take", [x, indices], {"axis": axis, "mode": "wrap"})[0]


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    axis %= x.ndim
    shape, count = x.shape, indices.shape[axis]
    indices = broadcast_to(indices, (*shape[:axis], count, *shape[axis + 1 :]))
    if not indices.size:
        return full_like(x, 0, indices.shape)
    if count == 1:
        return repairs.run("pick", [x, indices], {"axis": axis, "keepdims": True, "mode": "wrap"})[0]
    columns = [op("slice_axis", indices, axis=axis, begin=i, end=i + 1) for i in range(count)]
    return concat([take_along_axis(x, column, axis=axis) for column in columns], axis=axis)


# Reductions and products


def _reduce(name: str, x: Array, axis: Axis, keepdims: bool) -> Array:
    old = x.shape
    axes = sorted(a % len(old) for a in (range(len(old)) if axis is None else np.ravel(axis).astype(int).tolist()))
    shape = [1 if a in axes else size for a, size in enumerate(old) if keepdims or a not in axes]
    count = math.prod(old[a] for a in axes)
    if 0 in old:
        return full_like(x, {"sum": 0, "max": -math.inf, "min": math.inf}[name], shape)
    if count == 1:
        return reshape(x, shape)
    long = [a for a in axes if old[a] > 1]
    adjacent = math.prod(old[long[0] : long[-1] + 1]) == count
    if name == "sum" and adjacent and math.prod(old) >= _BLAS_REDUCTION and dtype_of(x) in ("float32", "float64"):
        # MXNet's reductions work out each element's index by division.
        before, after = math.prod(old[: long[0]]), math.prod(old[long[-1] + 1 :])
        if after == 1 and before > 1:
            return reshape(op("dot", reshape(x, (before, count)), full_like(x, 1, (count, 1))), shape)
        if after > 1:
            ones = full_like(x, 1, (before, 1, count))
            return reshape(op("batch_dot", ones, reshape(x, (before, count, after))), shape)
    return reshape(repairs.run(name, [x], {"axis": tuple(axes), "keepdims": keepdims})[0], shape)


def sum(x: Array, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    if dtype is None and not is_float(x) and np.dtype(x.dtype).itemsize == 1:
        dtype = int32
    return _reduce("sum", x if dtype is None else cast(x, dtype), axis, keepdims)


def max(x: Array, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _reduce("max", x, axis, keepdims)


def min(x: Array, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return _reduce("min", x, axis, keepdims)


def mean(x: Array, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    # In float16 the sum may overflow where the mean does not.
    total = sum(x, axis=axis, keepdims=keepdims, dtype=float32 if dtype_of(x) == "float16" else None)
    return cast(total * (total.size / x.size if x.size else math.nan), x.dtype) if total.size else total


def any(x: Array, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return not_equal(sum(cast(not_equal(x, 0), float32), axis=axis, keepdims=keepdims), 0)


def all(x: Array, /, *, axis: Axis = None, keepdims: bool = False) -> Array:
    return logical_not(any(equal(x, 0), axis=axis, keepdims=keepdims))


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    if axis is None:
        return reshape(argmax(reshape(x, (-1,)), axis=0), (1,) * (x.ndim if keepdims else 0))
    # The index has the dtype of the values, and float32 counts exactly only to 2^24.
    exact = x if dtype_of(x) == "float32" and x.shape[axis] < 1 << 24 else cast(x, float64)
    return cast(constant("argmax", exact, axis=axis, keepdims=keepdims), int32)


def matmul(a: Array, b: Array, /) -> Array:
    a, b = _alike(a, b)
    left, right = (a.shape if a.ndim > 1 else (1, *a.shape)), (b.shape if b.ndim > 1 else (*b.shape, 1))
    if left[-1] != right[-2]:
        raise ValueError(f"Arrays of shapes {a.shape} and {b.shape} have no matrix product.")
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if not (a.size and b.size):
        return full_like(a, 0, shape)
    if dtype_of(a) not in ("float32", "float64") and a.ctx.device_type != "gpu":
        wide = float32 if is_float(a) else float64
        return cast(matmul(cast(a, wide), cast(b, wide)), a.dtype)
    if math.prod(right[:-2]) == 1:
        return reshape(op("dot", reshape(a, (-1, left[-1])), reshape(b, right[-2:])), shape)
    a = reshape(broadcast_to(reshape(a, left), (*batch, *left[-2:])), (-1, *left[-2:]))
    b = reshape(broadcast_to(reshape(b, right), (*batch, *right[-2:])), (-1, *right[-2:]))
    return reshape(op("batch_dot", a, b), shape)
