"""A forward pass on JAX, seen from inside."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from unigrad import cleanup
from unigrad.contract.backend import Arrays
from unigrad.contract.inspector import Inspector
from unigrad.diagnosis.flow import TO_INTEGER, Flow
from unigrad.porting.form import Layer
from unigrad_jax import closures, private
from unigrad_jax.describe import describe


class JaxInspector(Inspector):
    libraries = ("jax", "jaxlib", "flax", "equinox", "keras", "optax")

    def describe(self, layer: Any, nest: Any) -> list[Layer]:
        return describe(layer, nest)

    def level(self) -> Hashable:
        return id(private.current_trace())

    def unmapped(self, level: Hashable, hook: Callable[[Any, Any], Any], args: Any, output: Any) -> Any:
        return private.outside_vmap(hook, (args, output), None)

    def stop_gradient(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

    @contextmanager
    def following(self, flow: Flow) -> Iterator[None]:
        item = flow.leaving(".item()", lambda tracer, *args: tracer.aval.item.fun(tracer, *args))
        with cleanup.Block():
            _Follower(flow).activate()
            cleanup.patch(jax.core.Tracer, "item", item)
            private.disable_jit()
            yield

    @contextmanager
    def substituting(self, variables: Arrays, values: Arrays) -> Iterator[Arrays]:
        with closures.substituting(variables, values):
            yield values


class _Follower(private.Interceptor):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self._flow = flow

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        result = super().process_primitive(primitive, values, params)
        self._note(primitive.name, values, result if primitive.multiple_results else [result])
        return result

    def process_custom_jvp_call(self, primitive: Any, function: Any, jvp: Any, values: Any, **params: Any) -> Any:
        results = super().process_custom_jvp_call(primitive, function, jvp, values, **params)
        self._note("", values, results)
        return results

    def process_custom_vjp_call(self, primitive: Any, *arguments: Any, **params: Any) -> Any:
        results = super().process_custom_vjp_call(primitive, *arguments, **params)
        self._note("", arguments[-1], results)
        return results

    def _note(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        kinds = [jax.typeof(output).dtype for output in outputs]
        if name == "convert_element_type" and jnp.issubdtype(kinds[0], jnp.integer):
            name = TO_INTEGER
        floating = [y for y, kind in zip(outputs, kinds, strict=True) if jnp.issubdtype(kind, jnp.inexact)]
        self._flow.operation(name, inputs, outputs, floating)
