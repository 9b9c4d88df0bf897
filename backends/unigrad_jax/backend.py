"""unigrad's contract, on JAX."""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unigrad import errors, memory
from unigrad.contract.backend import (
    Array,
    Arrays,
    Backend,
    Differentiable,
    Gradients,
    OneSample,
    Pullback,
    Stage,
)
from unigrad.contract.module import Module
from unigrad.contract.taps import Tap
from unigrad_jax import autograd, closures, compiling, kernels, namespace, nests, private, sharding, tap, translation

# The collections of a Linen variables dict that Flax's own layers keep state in.
_LINEN_STATE = frozenset({"batch_stats", "cache", "intermediates", "perturbations"})


class JaxBackend(Backend):
    name = "jax"
    framework = jax
    xp = namespace.xp
    immutable = True
    fills_host_buffers = True

    # Arrays

    def is_array(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def dtype(self, array: Array) -> str:
        return kernels.dtype_name(array.dtype)

    def device(self, array: Array) -> Hashable:
        """`None` where JAX is free to choose: under a transform, and for an array that was never placed."""
        if isinstance(array, jax.core.Tracer) or not array.committed:
            return None
        if isinstance(array.sharding, jax.NamedSharding):
            return jax.NamedSharding(array.sharding.mesh, jax.P())
        return array.device

    def cast(self, array: Array, dtype: str) -> Array:
        return array if self.dtype(array) == dtype else array.astype(dtype)

    def from_numpy(self, array: np.ndarray, dtype: str, like: Array | None) -> Array:
        # A copy, as JAX would read the caller's memory after the call has returned.
        own = np.array(array, dtype=jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)), order="C")
        with private.untransformed():
            return jax.device_put(own, None if like is None else self.device(like))

    def to_numpy(self, array: Array) -> np.ndarray:
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        return np.asarray(array, dtype=np.float32 if array.dtype == jnp.bfloat16 else None)

    def part(self, array: Array, axis: int, start: int, stop: int) -> Array:
        return sharding.gathering(super().part)(array, axis, start, stop)

    def is_concrete(self, array: Array) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def protect(self, array: Array, graph: bool) -> Array:
        return closures.distinct(array)

    def snapshot(self, array: Array) -> Array:
        return array

    def release(self, arrays: Arrays, graph: bool) -> Arrays:
        if not private.is_transformed():
            for array in arrays:
                array.block_until_ready()
        return arrays

    def capacity(self, like: Array) -> int:
        devices = like.devices() if self.is_concrete(like) else jax.local_devices()[:1]
        limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
        return sum(limits) if all(limits) else memory.host_capacity()

    def open_nest(self, value: object) -> tuple[Sequence[str], list[Any], Any] | None:
        return nests.open_nest(value)

    # Models

    def adapt(self, value: object, like: Array | None) -> Module | None:
        if (nnx := sys.modules.get("flax.nnx")) and isinstance(value, nnx.Pytree | nnx.Variable):
            from unigrad_jax.models.nnx import NnxModule

            return NnxModule(value)
        if (equinox := sys.modules.get("equinox")) and isinstance(value, equinox.Module):
            from unigrad_jax.models.equinox import EquinoxModule

            return EquinoxModule(value)
        return None

    def adapt_function(self, function: Callable[..., Any]) -> Module | None:
        if not sys.modules.get("flax.linen"):
            return None
        from unigrad_jax.models.linen import LinenLayers

        return LinenLayers(function)

    def is_frozen(self, array: Array, name: str) -> bool:
        return not _LINEN_STATE.isdisjoint(name.split(".")[:-1]) and "flax" in sys.modules

    # Autograd

    def scope(self, double: bool) -> AbstractContextManager[Any]:
        return jax.enable_x64(True) if double else closures.NewCall()

    def beside(self, like: Array) -> AbstractContextManager[Any]:
        return sharding.mesh_of(like)

    def transforming(self) -> bool:
        return private.is_transformed()

    def translate(self, error: Exception) -> errors.UnigradError | None:
        return translation.translate(error)

    def vjp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool, watching: bool = False
    ) -> Pullback:
        return autograd.JaxPullback(fn, primals, variables, watching)

    def jvp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, tangents: Gradients, *, many: bool
    ) -> tuple[Arrays, Arrays, Gradients]:
        return autograd.jvp(fn, primals, variables, tangents, many)

    def vmap(self, fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
        return jax.vmap(fn)(sharding.aligned(batch))

    def tap(
        self,
        fn: OneSample,
        batch: Arrays,
        variables: Arrays,
        *,
        rules: bool,
        graph: bool,
        afford: Callable[[int], None],
    ) -> tuple[list[list[Tap]], Array, Arrays]:
        return tap.tap(fn, sharding.aligned(batch), variables, rules, afford)

    def compile(self, fn: Stage, arrays: Arrays, variables: Arrays) -> Stage:
        return compiling.Compiled(fn)

    def repeat_where(self, mask: Array, body: Callable[[Array, Arrays], Arrays], carry: Arrays) -> Arrays:
        return (super().repeat_where if self.is_concrete(mask) else kernels.repeat_where)(mask, body, carry)

    # Kernels of the losses and the factored path

    def full_precision(self) -> AbstractContextManager[Any]:
        return jax.default_matmul_precision("highest")

    log_softmax = staticmethod(jax.nn.log_softmax)
    squared_norms = staticmethod(kernels.squared_norms)
    outer_product = staticmethod(kernels.outer_product)
    scatter_rows = staticmethod(kernels.scatter_rows)
    patches = staticmethod(kernels.patches)
