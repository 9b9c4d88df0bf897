"""Small array routines on top of a backend's primitives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unigrad import memory
from unigrad.contract.backend import Array, Arrays, Backend


def is_inexact(backend: Backend, value: Any) -> bool:
    return backend.is_array(value) and backend.dtype(value).startswith(("float", "bfloat", "complex"))


def is_complex(backend: Backend, array: Array) -> bool:
    return backend.dtype(array).startswith("complex")


def size(backend: Backend, array: Array) -> int:
    return math.prod(backend.shape(array))


def nbytes(backend: Backend, array: Array) -> int:
    return size(backend, array) * memory.item_size(backend.dtype(array))


def widened(backend: Backend, array: Array) -> Array:
    """In a dtype that sums of squares can accumulate in."""
    return backend.cast(array, "float32") if backend.dtype(array) in ("float16", "bfloat16") else array


def zeros(backend: Backend, shape: tuple[int, ...], like: Array) -> Array:
    return backend.xp.zeros(shape, dtype=like.dtype, device=backend.device(like))


def arange(backend: Backend, size: int, like: Array) -> Array:
    return backend.xp.arange(size, dtype=backend.xp.int32, device=backend.device(like))


def widest(backend: Backend, reals: Sequence[Array]) -> Arrays:
    """Arrays of float32 or float64, in one dtype."""
    dtype = max(map(backend.dtype, reals))
    return [backend.cast(array, dtype) for array in reals]


def summed(backend: Backend, reals: Arrays) -> Array:
    """Of small arrays of one shape, in two operations however many they are."""
    return reals[0] if len(reals) == 1 else backend.xp.sum(backend.xp.stack(widest(backend, reals)), axis=0)


def reshaped(backend: Backend, array: Array, shape: tuple[int, ...]) -> Array:
    return array if backend.shape(array) == shape else backend.xp.reshape(array, shape)


def joined(backend: Backend, arrays: Arrays, axis: int = 0) -> Array:
    return arrays[0] if len(arrays) == 1 else backend.xp.concat(arrays, axis=axis)


def swapped(backend: Backend, array: Array, order: tuple[int, ...]) -> Array:
    return array if order == tuple(range(len(order))) else backend.xp.permute_dims(array, order)


def linked(backend: Backend, gradient: Array, primal: Array) -> Array:
    """The same value, with a path to `primal`, so that a linear function's second derivative is a true zero."""
    xp = backend.xp
    zero = xp.zeros_like(primal)
    return gradient + backend.cast(xp.sum(xp.where(xp.not_equal(zero, zero), primal, zero)), backend.dtype(gradient))


def describe(backend: Backend, value: Any) -> str:
    """A value, for an error message."""
    if backend.is_array(value):
        return f"an array of {backend.dtype(value)} with shape {backend.shape(value)}"
    if isinstance(value, np.ndarray):
        return f"a NumPy array of {value.dtype} with shape {value.shape}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def same_shape(a: tuple[int | None, ...], b: tuple[int | None, ...]) -> bool:
    """An axis of a traced array may be unknown."""
    return len(a) == len(b) and all(m == n or m is None or n is None for m, n in zip(a, b, strict=True))
