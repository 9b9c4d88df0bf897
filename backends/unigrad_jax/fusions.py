"""XLA on a CPU computes garbage where it fuses a broadcast, a matrix product and a sum into one library call.

The factored norms of a layer before a mean over positions are just that. A step is compiled without such fusions.
Inside a user's own `jit`, whose options are theirs, unigrad's products go through an operation that ends the fusion.
"""

from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp

from unigrad.contract.backend import Array

SAFE_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": ",".join(
        f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{op}" for op in ("DOT", "CONVOLUTION")
    )
}
compiled_safely: ContextVar[bool] = ContextVar("compiled_safely", default=False)


def unfused(product: Array) -> Array:
    if compiled_safely.get() or not isinstance(product, jax.core.Tracer) or product.dtype.kind in "biu":
        return product
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def matmul(x1: Array, x2: Array, /, **options: Any) -> Array:
    return unfused(jnp.matmul(x1, x2, **options))
