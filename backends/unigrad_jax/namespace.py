"""`jax.numpy`, which follows the array API, made to take explicitly sharded arrays as well."""

from types import SimpleNamespace

import jax.numpy as jnp

from unigrad_jax import fusions, kernels
from unigrad_jax.sharding import gathering, keeping_rows

_MAY_MIX_SHARDS = ("concat", "stack", "take_along_axis")

xp = SimpleNamespace(**vars(jnp) | {name: gathering(getattr(jnp, name)) for name in _MAY_MIX_SHARDS})
xp.matmul = gathering(fusions.matmul)
xp.reshape, xp.take = (gathering(keeping_rows(function)) for function in (kernels.reshape, jnp.take))
