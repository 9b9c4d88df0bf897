"""A `tf.Module`, as the core sees it. Its variables cannot be swapped, so a pass is undone afterwards."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from unigrad.contract.module import Array, Module, Run, Running, Slot
from unigrad.errors import ArgumentError
from unigrad_tensorflow import graphs, private

_lock = threading.RLock()  # A pass changes the module until it is undone.


class TensorFlowModule(Module):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.slots = []
        self._layers: dict[str, Any] = {"": model}
        self._variables: list[int] = []  # The positions of the slots that no guest looks after.
        self._guests: list[tuple[str, int, Module]] = []  # Keras layers, each with its name and first slot.
        self._add_members(model, "", (id(model),))
        self.unbuilt = not self.slots or any(guest.unbuilt for _, _, guest in self._guests)

    def _add_members(self, holder: Any, prefix: str, above: tuple[int, ...]) -> None:
        keras = sys.modules.get("keras")
        for key, value in _members(holder):
            name = f"{prefix}{key}"
            if isinstance(value, tf.Variable):
                self._variables.append(len(self.slots))
                self.slots.append(Slot(name, "weight" if value.trainable else "state", value))
            elif keras and isinstance(value, keras.Layer | keras.Variable):
                self._add_guest(name, value)
            elif isinstance(value, tf.Module | Mapping | list | tuple) and id(value) not in above:
                if isinstance(value, tf.Module):
                    self._layers[name] = value
                self._add_members(value, f"{name}.", (*above, id(value)))

    def _add_guest(self, name: str, value: Any) -> None:
        from unigrad_tensorflow.keras.module import KerasModule

        guest = KerasModule(value, name)
        self._guests.append((name, len(self.slots), guest))
        self.slots += guest.slots

    def read(self) -> list[Array]:
        arrays = [slot.origin for slot in self.slots]
        for _, start, guest in self._guests:
            arrays[start : start + len(guest.slots)] = guest.read()
        return arrays

    def write(self, values: Mapping[int, Array]) -> Any:
        for position, value in values.items():
            self.slots[position].origin.assign(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        layers = {name: layer for name, layer in self._layers.items() if name}
        for _, _, guest in self._guests:
            layers.update(guest.layers())
        return layers

    def modes(self) -> Hashable:
        return tuple(guest.modes() for _, _, guest in self._guests)

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        if run.training and not self._guests and not any(map(_takes_training, self._layers.values())):
            raise ArgumentError(
                f"training=True needs a module whose __call__ takes `training`, but {type(self.model).__name__} "
                "has none. Add that argument, or leave training out."
            )
        with _lock, ExitStack() as stack:
            guests = [
                (start, stack.enter_context(guest.running(arrays[start : start + len(guest.slots)], run)))
                for _, start, guest in self._guests
            ]
            if run.training is not None or run.on_layer is not None:
                for name, layer in {id(m): (n, m) for n, m in reversed(self._layers.items())}.values():
                    if callable(layer):
                        stack.enter_context(_intercepting(name, layer, run))
            variables = {position: self.slots[position].origin for position in self._variables}
            written = stack.enter_context(_undoing(variables))
            for position, variable in variables.items():
                if arrays[position] is not variable:
                    variable.assign(arrays[position])

            def state() -> dict[int, Array]:
                new = {p: tf.identity(variables[p]) for p in written() if self.slots[p].role == "state"}
                return new | {
                    start + p: value for start, guest in guests for p, value in guest.state().items()
                }

            yield Running(self.model, state)


def _members(holder: Any) -> Any:
    if isinstance(holder, tf.Module):
        return [item for item in vars(holder).items() if not private.is_bookkeeping(item[0])]
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


@contextmanager
def _undoing(variables: dict[int, Any]) -> Iterator[Any]:
    """Puts the variables back. It gives a function that lists those which the pass may have written."""
    before = {position: variable.value() for position, variable in variables.items()}
    graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
    start = 0 if graph is None else len(graph.get_operations())

    def written() -> list[int]:
        if graph is None:
            return list(variables)
        inner = any(graphs.WRITES.fullmatch(node.op) for node in private.inner_nodes(graph))
        writers = [op for op in graph.get_operations()[start:] if inner or graphs.WRITES.fullmatch(op.type)]
        handles = {id(tensor) for op in writers for tensor in op.inputs}
        return [position for position, v in variables.items() if id(graph.capture(v.handle)) in handles]

    try:
        yield written
    finally:
        for position in written():
            private.restore(variables[position], before[position])


def _takes_training(module: Any) -> bool:
    return callable(module) and "training" in inspect.signature(module.__call__).parameters


@contextmanager
def _intercepting(name: str, module: Any, run: Run) -> Iterator[None]:
    """Passes `training` to the module and its output to the hook. Python finds `__call__` on the class alone."""
    kind, call, thread = type(module), module.__call__, threading.get_ident()
    signature = inspect.signature(call) if run.training is not None and _takes_training(module) else None
    # A traced function would not run the hooks of the layers inside it.
    inner = getattr(call, "python_function", call) if run.on_layer else call

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return call(*args, **kwargs)
        if signature is not None and "training" not in signature.bind_partial(*args, **kwargs).arguments:
            kwargs["training"] = run.training
        output = inner(*args, **kwargs)
        return run.on_layer(name, module, args, output) if run.on_layer and name else output

    attributes = vars(module)
    before = attributes.get(_INTERCEPTOR)
    try:
        attributes[_INTERCEPTOR] = functools.wraps(call, updated=())(intercepted)
        if before is None:
            object.__setattr__(module, "__class__", _intercepted_class(kind))
        yield
    finally:
        object.__setattr__(module, "__class__", kind)
        attributes[_INTERCEPTOR] = before
        if before is None:
            del attributes[_INTERCEPTOR]


_INTERCEPTOR = "_unigrad_call"


@functools.lru_cache(maxsize=256)
def _intercepted_class(kind: type) -> type:
    call = property(lambda module: vars(module)[_INTERCEPTOR])
    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
