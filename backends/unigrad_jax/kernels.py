"""The array operations of the factored path that the array API lacks, or does slowly."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from unigrad import host
from unigrad.contract.backend import Array, Arrays
from unigrad.contract.taps import Window
from unigrad_jax import fusions, private, sharding
from unigrad_jax.sharding import gathering


@cache  # NumPy works a dtype's name out in Python each time.
def dtype_name(dtype: Any) -> str:
    return dtype.name


def _fills_on_host(shape: tuple[int, ...], *operands: Array) -> bool:
    """Whether NumPy is to write this result, which spares it most of the page faults that XLA's memory takes."""
    if not host.is_huge(shape, dtype_name(operands[0].dtype)) or private.is_transformed():
        return False
    devices = set().union(*(operand.devices() for operand in operands))
    return len(devices) == 1 and devices.pop().platform == "cpu"


def _adopt(buffer: np.ndarray, like: Array) -> Array:
    return jax.device_put(buffer, like.sharding if like.committed else None, may_alias=True)


@jax.jit
def squared_norms(matrix: Array) -> Array:
    return jnp.sum(jnp.real(matrix * jnp.conj(matrix)), axis=1)


def reshape(array: Array, shape: tuple[int, ...], /, **options: Any) -> Array:
    """Eagerly, JAX's own reshape is a copy."""
    if isinstance(array, jax.Array) and not options and _fills_on_host(array.shape, array):
        return _adopt(np.asarray(array).reshape(shape), array)
    return jnp.reshape(array, shape, **options)


def outer_product(rows: Array, columns: Array) -> Array:
    shape = (rows.shape[0], rows.shape[2], columns.shape[2])
    if not _fills_on_host(shape, rows, columns):
        return fusions.unfused(_outer_product(rows, columns))
    return _adopt(host.outer_product(np.asarray(rows), np.asarray(columns)), rows)


@gathering
@jax.jit
def _outer_product(rows: Array, columns: Array) -> Array:
    rows = jnp.matrix_transpose(rows)
    return rows * columns if columns.shape[1] == 1 else rows @ columns


def scatter_rows(indices: Array, rows: Array, size: int) -> Array:
    shape = (rows.shape[0], size, rows.shape[2])
    if not _fills_on_host(shape, rows, indices):
        return _scatter_rows(indices, rows, size)
    return _adopt(host.scatter_rows(np.asarray(indices), np.asarray(rows), size), rows)


@gathering
@partial(jax.jit, static_argnames="size")
def _scatter_rows(indices: Array, rows: Array, size: int) -> Array:
    return jax.vmap(lambda i, r: jnp.zeros((size, r.shape[1]), r.dtype).at[i].add(r))(indices, rows)


@gathering
@partial(jax.jit, static_argnames="window")
def patches(images: Array, window: Window) -> Array:
    """By slices: `lax.conv_general_dilated_patches` is a grouped convolution, which XLA runs slowly on a CPU."""
    first = 1 if window.channels_last else 2
    space = slice(first, first + len(window.kernel))
    padding = [(0, 0, 0)] * images.ndim
    padding[space] = [(before, after, 0) for before, after in window.padding]
    images = lax.pad(images, jnp.zeros((), images.dtype), padding)
    views = []
    for where in window.slices(images.shape[space]):
        axes = [slice(0, size, 1) for size in images.shape]
        axes[space] = where
        views.append(lax.slice(images, [a.start for a in axes], [a.stop for a in axes], [a.step for a in axes]))
    positions = math.prod(views[0].shape[space])
    if window.channels_last:
        return jnp.concat(views, axis=-1).reshape(len(images), positions, len(views) * images.shape[-1])
    return jnp.stack(views, axis=2).reshape(len(images), images.shape[1] * len(views), positions)


def repeat_where(mask: Array, body: Callable[[Array, Arrays], Arrays], carry: Arrays) -> Arrays:
    """For a traced mask."""

    @jax.checkpoint  # A derivative would otherwise keep room for what every step makes, also those not taken.
    def step(carry: Arrays, entry: tuple[Array, Array]) -> tuple[Arrays, None]:
        wanted, index = entry

        def taken() -> Arrays:
            return list(map(sharding.as_typed, body(index, carry), carry))

        return lax.cond(wanted, taken, lambda: carry), None

    return lax.scan(step, list(carry), (sharding.whole(mask), jnp.arange(len(mask), dtype=jnp.int32)[:, None]))[0]
