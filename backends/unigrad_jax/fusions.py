"""XLA on a CPU computes garbage where it fuses a broadcast, a matrix product and a sum into one library call.

The factored norms of a layer before a mean over positions are just that. A step in which XLA has made such a
fusion is compiled again without any, which slows its sums. Inside a user's own `jit`, whose options are
theirs, unigrad's products go through an operation that ends the fusion.
"""

import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from unigrad.contract.backend import Array

SAFE_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": ",".join(
        f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{op}" for op in ("DOT", "CONVOLUTION")
    )
}


@dataclass
class Step:
    tapped: bool = False  # Per-sample work often has the fault, and is faster without the fusions in any case.


tracing: ContextVar[Step | None] = ContextVar("tracing", default=None)


def has_faulty_fusion(hlo: str) -> bool:
    """Whether, in a compiled module's text, a broadcast leads to a product within one library call."""
    bodies = dict(re.findall(r"^(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.DOTALL | re.MULTILINE))
    fused = re.findall(r"calls=(%[\w.-]+).*__ynn_fusion", hlo)
    unread = len(fused) < hlo.count("__ynn_fusion") or not bodies.keys() >= set(fused)
    return unread or any(_multiplies_a_broadcast(bodies[name]) for name in fused)


def _multiplies_a_broadcast(body: str) -> bool:
    from_broadcast: set[str] = set()
    for name, operation, operands in re.findall(r"(%\S+) = \S+ ([\w-]+)\((.*?)\)", body):
        if operation == "broadcast" or not from_broadcast.isdisjoint(re.findall(r"%[\w.-]+", operands)):
            if operation in ("dot", "convolution"):
                return True
            from_broadcast.add(name)
    return False


def unfused(product: Array) -> Array:
    if tracing.get() or not isinstance(product, jax.core.Tracer) or product.dtype.kind in "biu":
        return product
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def matmul(x1: Array, x2: Array, /, **options: Any) -> Array:
    return unfused(jnp.matmul(x1, x2, **options))
