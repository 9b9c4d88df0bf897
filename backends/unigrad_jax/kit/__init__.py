"""The conformance suite's models and tools in JAX: Flax NNX, Equinox, Flax Linen and plain nests."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from flax import nnx
from jax import numpy as jnp

import unigrad as ug
from unigrad.conformance.kit import Function, Kit
from unigrad.conformance.nets import Net, Scope, Weights

from .equinox_models import equinox_model
from .flax_models import JittedNNXModel, NNXModel, linen_model
from .ops import OPS
from .pitfalls import EXTRAS


def _nest_model(net: Net, weights: Weights, array: Any) -> Any:
    def apply(params: Any, x: Any) -> Any:
        def dense(name: str) -> Function:
            return lambda x: x @ params[name]["kernel"] + params[name]["bias"]

        return net.forward(Scope(net, OPS, dense, dense), x)

    return ug.Functional(apply, jax.tree.map(array, weights))


def _grad(function: Function) -> Function:
    return jax.grad(lambda x: function(x).sum())


def _in_scan(function: Function) -> Function:
    return lambda x: jax.lax.scan(lambda total, _: (total + function(x) / 2, None), 0 * x, length=2)[0]


def _named_devices() -> dict[str, Any]:
    return {f"{device.platform}:{device.id}": device for device in (*jax.devices(), *jax.devices("cpu"))}


class JaxKit(Kit):
    name = "jax"
    flavours = ("nnx", "equinox", "linen")
    wrappers = ("nest", "jitted")
    immutable = ("equinox", "linen", "nest")
    functional = ("linen", "nest")
    dtypes = ("float16", "bfloat16", "complex64")
    transforms: ClassVar = {"jit": jax.jit, "vmap": jax.vmap, "scan": _in_scan}
    differentiators: ClassVar = {"grad": _grad, "jit_grad": lambda function: jax.jit(_grad(function))}
    extras = EXTRAS
    hosts_keras = True
    quick_stride = 4
    prepared_is_quicker = True
    ops = OPS

    _made = itertools.count(1)

    def __init__(self, flavour: str, device: str | None = None) -> None:
        super().__init__(flavour, device)
        if next(self._made) % 400 == 0:  # Compiled code would use up the process's memory maps over a full run.
            jax.clear_caches()

    @staticmethod
    def devices() -> list[str]:
        return list(_named_devices())

    @staticmethod
    def add_second_cpu() -> None:
        with suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", max(2, jax.config.jax_num_cpu_devices))

    @contextmanager
    def precision(self, dtype: str) -> Iterator[None]:
        # Not `default_matmul_precision`, which would miss the threads that a check starts.
        before = jax.config.jax_default_matmul_precision
        jax.config.update("jax_default_matmul_precision", "highest")
        try:
            with jax.enable_x64(True) if dtype == "float64" else nullcontext():
                yield
        finally:
            jax.config.update("jax_default_matmul_precision", before)

    def array(self, values: np.ndarray, dtype: str | None = None) -> Any:
        return jax.device_put(values.astype(jnp.dtype(dtype or "int32")), _named_devices()[self.device])

    def numpy(self, array: Any) -> np.ndarray:
        values = np.array(array)
        return values.astype(np.float32) if values.dtype.name == "bfloat16" else values

    def describe(self, array: Any) -> tuple[str, str] | None:
        if not isinstance(array, jax.Array):
            return None
        return array.dtype.name, " ".join(f"{device.platform}:{device.id}" for device in array.devices())

    def build(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> Any:
        array = partial(self.array, dtype=dtype)
        if self.flavour == "equinox":
            return equinox_model(net, weights, array)
        if self.flavour == "linen":
            return linen_model(net, weights, array)
        if self.flavour == "nest":
            return _nest_model(net, weights, array)
        return (JittedNNXModel if self.flavour == "jitted" else NNXModel)(net, weights, array, dtype)

    def state(self, model: Any) -> dict[str, Any]:
        state: dict[str, Any] = {"settings": (jax.config.jax_enable_x64, jax.config.jax_default_device)}
        if isinstance(model, nnx.Module):
            for path, node in nnx.iter_graph(model):
                if isinstance(node, nnx.Module):
                    modes = [getattr(node, mode, None) for mode in ("deterministic", "use_running_average")]
                    state[f"module {path}"] = type(node), modes
                elif isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
                    state[f"variable {path}"] = self.numpy(node[...])
                    state[f"identity of {path}"] = id(node)
        else:  # immutable, but a donated buffer would be gone
            leaves = jax.tree.leaves(model.params if isinstance(model, ug.Functional) else model)
            state |= {f"leaf {i}": self.numpy(leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        return state

    def weight(self, model: Any, name: str) -> Any:
        if isinstance(model, ug.Functional):
            return model.params[name]
        return getattr(model, name)[...] if isinstance(model, nnx.Module) else getattr(model, name)

    def train(self, model: Any) -> None:
        model.train()

    def descend(self, model: Any, tree: Any) -> Any:
        if isinstance(model, nnx.Module):
            nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), tree))
            return model
        if isinstance(model, ug.Functional):
            return ug.Functional(model.fn, jax.tree.map(jnp.subtract, model.params, tree))
        return eqx.apply_updates(model, jax.tree.map(jnp.negative, tree))

    def native_grad(self, function: Function, x: Any) -> Any:
        return _grad(function)(x)


KIT = JaxKit
