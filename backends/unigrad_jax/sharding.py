"""Meshes with explicit axes, as `jax.make_mesh` makes them.

There a sharding is part of an array's type, and JAX refuses an operation whose result it could shard in two ways.
"""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax

from unigrad.contract.backend import Array, Arrays
from unigrad_jax import private


def _is_explicit(value: Any) -> bool:
    return isinstance(value, jax.Array) and bool(jax.typeof(value).sharding.mesh.explicit_axes)


def mesh_of(like: Array) -> AbstractContextManager[Any]:
    """A backward pass makes new arrays on the current mesh, which must be that of the data."""
    if not _is_explicit(like) or not jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    if private.is_transformed():
        return jax.sharding.use_abstract_mesh(jax.typeof(like).sharding.mesh)
    return jax.set_mesh(like.sharding.mesh)


def as_typed(array: Array, like: Array) -> Array:
    """A tangent or cotangent must be sharded as the array that it belongs to."""
    return jax.reshard(array, jax.typeof(like).sharding) if _is_explicit(like) else array


def aligned(batch: Arrays) -> Arrays:
    """`vmap` needs the mapped axes to be sharded alike."""
    for array in filter(_is_explicit, batch):
        if axis := (sharding := jax.typeof(array).sharding).spec[0]:
            return [jax.reshard(x, sharding.update(spec=jax.P(axis, *jax.typeof(x).sharding.spec[1:]))) for x in batch]
    return list(batch)


def whole(value: Any) -> Any:
    """With all of it on every device."""
    return jax.reshard(value, jax.typeof(value).sharding.update(spec=jax.P())) if _is_explicit(value) else value


def gathering(function: Callable[..., Array]) -> Callable[..., Array]:
    """The function, on operands that are made whole on every device if JAX refuses them sharded."""

    @functools.wraps(function)
    def forgiving(*args: Any, **kwargs: Any) -> Array:
        try:
            return function(*args, **kwargs)
        except private.ShardingTypeError:
            return function(*(jax.tree.map(whole, x) if isinstance(x, list) else whole(x) for x in args), **kwargs)

    return forgiving


def keeping_rows(function: Callable[..., Array]) -> Callable[..., Array]:
    """For `reshape` and `take`, which JAX refuses also where each shard of the leading axis could stay where it is."""

    @functools.wraps(function)
    def sharded(x: Array, other: Any, /, **kwargs: Any) -> Array:
        def apply(x: Array, *indices: Array) -> Array:
            return function(x, *(indices or [other]), **kwargs)

        operands = (x, other) if isinstance(other, jax.Array) else (x,)
        try:
            return apply(*operands)
        except private.ShardingTypeError:
            rows = jax.typeof(operands[-1] if kwargs.get("axis") == 0 else x).sharding
            shape = jax.eval_shape(apply, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in operands)).shape
            axes = rows.spec[0] if len(rows.spec) else None
            names = (axes,) if isinstance(axes, str) else axes or ()
            if not (names and shape) or shape[0] % math.prod(rows.mesh.shape[name] for name in names):
                raise
            return jax.sharding.auto_axes(apply, out_sharding=rows.update(spec=jax.P(axes)))(*operands)

    return sharded
