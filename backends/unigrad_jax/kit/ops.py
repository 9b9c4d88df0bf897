"""The suite's operators in JAX."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
from jax import numpy as jnp


@jax.custom_vjp
def _cube(x: Any) -> Any:
    return x**3


_cube.defvjp(lambda x: (x**3, x), lambda x, cotangent: (3 * x**2 * cotangent,))


def _windows(x: Any) -> Any:
    return x.reshape(x.shape[0], x.shape[1] // 2, 2, x.shape[2] // 2, 2, x.shape[3])


_SAME_NAME = "exp log sqrt sin tanh abs sign round floor clip maximum add matmul reshape transpose"
OPS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in _SAME_NAME.split()},
    **{name: getattr(jax.nn, name) for name in ("sigmoid", "relu", "softplus", "softmax", "log_softmax")},
    relu_in_place=jax.nn.relu,
    mul=jnp.multiply,
    div=jnp.divide,
    where_positive=lambda test, a, b: jnp.where(test > 0, a, b),
    sum=lambda x, axis=-1: x.sum(axis),
    mean=lambda x, axis=-1: x.mean(axis),
    max=partial(jnp.max, axis=-1),
    prod=partial(jnp.prod, axis=-1),
    norm=partial(jnp.linalg.norm, axis=-1),
    einsum=lambda x, w: jnp.einsum("...i,ijk->...jk" if w.ndim == 3 else "...i,ij->...j", x, w),
    concat=lambda *parts: jnp.concatenate(parts, -1),
    split=lambda x: jnp.split(x, 2, -1),
    positions=lambda count, like: jnp.arange(count),
    to_image=lambda x, rank=4: x,
    from_image=lambda x, rank=4: x,
    max_pool=lambda x: jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    average_pool=lambda x: _windows(x).mean((2, 4)),
    number=lambda x: float(jax.lax.stop_gradient(x).sum()),
    checkpoint=lambda function, x: jax.checkpoint(function)(x),
    custom_cube=_cube,
    sine_loop=lambda x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.sin(s[1])), (0, x))[1],
    stop_gradient=jax.lax.stop_gradient,
    without_grad=lambda function, x: jax.lax.stop_gradient(function(x)),
    argmax=lambda x: x.argmax(-1).astype(x.dtype),
)
