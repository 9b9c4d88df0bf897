"""`jax.numpy`, which follows the array API, made to take explicitly sharded arrays as well."""

from types import SimpleNamespace

import jax.numpy as jnp

from unigrad_jax.sharding import gathering

_MAY_MIX_SHARDS = ("concat", "matmul", "reshape", "stack", "take", "take_along_axis")

xp = SimpleNamespace(**vars(jnp) | {name: gathering(getattr(jnp, name)) for name in _MAY_MIX_SHARDS})
