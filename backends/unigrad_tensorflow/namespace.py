"""The subset of the array API standard that unigrad uses and offers. TensorFlow has none of its own."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tensorflow as tf

from unigrad_tensorflow.graphs import unfused

Array = Any
Axis = int | tuple[int, ...] | None

float32, float64, int32 = tf.float32, tf.float64, tf.int32

abs, cos, exp, sign, sin, sqrt, tanh = tf.abs, tf.cos, tf.exp, tf.sign, tf.sin, tf.sqrt, tf.tanh
conj, log, log1p, real = tf.math.conj, tf.math.log, tf.math.log1p, tf.math.real
logical_and, logical_or, logical_not = tf.logical_and, tf.logical_or, tf.logical_not
matrix_transpose = tf.linalg.matrix_transpose


def on_device(device: str | None) -> Any:
    return tf.device(device) if device else nullcontext()


def to_numpy(array: Array) -> np.ndarray:
    return np.asarray((tf.cast(array, tf.float32) if array.dtype == tf.bfloat16 else array).numpy())


def _alike(a: Any, b: Any) -> tuple[Any, Any]:
    """A Python scalar takes the dtype of the array beside it."""
    if tf.is_tensor(b) and not tf.is_tensor(a):
        return tf.constant(a, b.dtype), b
    if tf.is_tensor(a) and not tf.is_tensor(b):
        return a, tf.constant(b, a.dtype)
    return a, b


def _binary(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda x1, x2: op(*_alike(x1, x2))


def _reduction(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis=None, keepdims=False: op(x, axis, keepdims)


maximum, minimum, equal, not_equal = map(_binary, (tf.maximum, tf.minimum, tf.equal, tf.not_equal))
less, greater_equal = _binary(tf.less), _binary(tf.greater_equal)
max, min, mean = map(_reduction, (tf.reduce_max, tf.reduce_min, tf.reduce_mean))


def all(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    return tf.reduce_all(tf.cast(x, tf.bool), axis, keepdims)


def any(x: Array, axis: Axis = None, keepdims: bool = False) -> Array:
    return tf.reduce_any(tf.cast(x, tf.bool), axis, keepdims)


def sum(x: Array, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Array:
    dtype = dtype or (tf.int32 if x.dtype == tf.bool else None)
    return tf.reduce_sum(x if dtype is None else tf.cast(x, dtype), axis, keepdims)


def argmax(x: Array, axis: int | None = None, keepdims: bool = False) -> Array:
    if axis is None:
        return tf.reshape(tf.argmax(tf.reshape(x, [-1])), [1] * len(x.shape) if keepdims else [])
    return tf.expand_dims(tf.argmax(x, axis), axis) if keepdims else tf.argmax(x, axis)


def isfinite(x: Array) -> Array:
    if x.dtype.is_complex:
        return isfinite(real(x)) & isfinite(tf.math.imag(x))
    return tf.math.is_finite(x) if x.dtype.is_floating else tf.ones_like(x, tf.bool)


def where(condition: Array, x1: Any, x2: Any) -> Array:
    return tf.where(condition, *_alike(x1, x2))


def clip(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def matmul(x1: Array, x2: Array) -> Array:
    if len(x2.shape) == 1:
        return tf.tensordot(x1, x2, 1)
    return tf.matmul(x1[None], x2)[..., 0, :] if len(x1.shape) == 1 else unfused(tf.matmul(x1, x2))


def asarray(obj: Any, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device):
        array = tf.convert_to_tensor(obj, dtype_hint=dtype)
        array = array if dtype is None else tf.cast(array, dtype)
        return tf.identity(array) if device and array.device != device else array


def astype(x: Array, dtype: Any) -> Array:
    return tf.cast(x, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device):
        if dtype in (tf.float32, tf.float64):
            return tf.range(start, stop, step, dtype)
        return asarray(tf.range(start, stop, step), dtype)


def eye(n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device):
        columns = tf.range(n_rows if n_cols is None else n_cols)
        return tf.cast(tf.equal(tf.range(n_rows)[:, None] + k, columns), dtype or float32)


def zeros(shape: Any, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device):
        return tf.zeros(shape, dtype or float32)


def ones(shape: Any, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device):
        return tf.ones(shape, dtype or float32)


def zeros_like(x: Array, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device or x.device):
        return tf.zeros_like(x, dtype)


def ones_like(x: Array, dtype: Any = None, device: str | None = None) -> Array:
    with on_device(device or x.device):
        return tf.ones_like(x, dtype)


def reshape(x: Array, shape: Any) -> Array:
    return tf.reshape(x, shape)


def broadcast_to(x: Array, shape: Any) -> Array:
    return tf.broadcast_to(x, shape)


def permute_dims(x: Array, axes: Sequence[int]) -> Array:
    return tf.transpose(x, [axis % len(axes) for axis in axes])


def concat(arrays: Sequence[Array], axis: int | None = 0) -> Array:
    if axis is None:
        return tf.concat([tf.reshape(array, [-1]) for array in arrays], 0)
    return tf.concat(list(arrays), axis)


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return tf.stack(list(arrays), axis)


def take(x: Array, indices: Array, axis: int | None = None) -> Array:
    size = tf.cast(tf.shape(x)[axis or 0], indices.dtype)
    return tf.gather(x, tf.where(indices < 0, indices + size, indices), axis=axis or 0)


def take_along_axis(x: Array, indices: Array, axis: int = -1) -> Array:
    last = len(x.shape) - 1
    if axis % len(x.shape) == last and x.shape[:-1].is_compatible_with(indices.shape[:-1]):
        return tf.gather(x, indices, axis=last, batch_dims=last)
    return tf.experimental.numpy.take_along_axis(x, indices, axis)
