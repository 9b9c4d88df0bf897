"""A `tf.Module`, as the core sees it. Its variables cannot be swapped, so a pass is undone afterwards."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from unigrad.contract.module import Array, Module, Run, Running, Slot
from unigrad.errors import ArgumentError
from unigrad_tensorflow import private
from unigrad_tensorflow.undo import Undo

_lock = threading.RLock()  # A pass changes the module until it is undone.
_have_run: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class TensorFlowModule(Module):
    def __init__(self, model: Any) -> None:
        self.model = model
        self.slots = []
        self._layers: dict[str, Any] = {"": model}
        self._variables: list[int] = []  # The positions of the slots that no guest looks after.
        self._guests: list[tuple[str, int, Module]] = []  # Keras layers, each with its name and first slot.
        self._holders: list[tuple[Any, Collection[Any]]] = []
        self._add_members(model, "", (id(model),))
        self.unbuilt = any(guest.unbuilt for _, _, guest in self._guests) or self._may_be_lazy()

    def _may_be_lazy(self) -> bool:
        """A module does not say whether it is built, but one that is not has a layer without variables."""
        return id(self.model) not in _have_run and any(
            not any(slot.name.startswith(name and f"{name}.") for slot in self.slots) for name in self._layers
        )

    def _add_members(self, holder: Any, prefix: str, above: tuple[int, ...]) -> None:
        keras, keys = sys.modules.get("keras"), []
        for key, value in _members(holder):
            name = f"{prefix}{key}"
            if isinstance(value, tf.Variable):
                self._variables.append(len(self.slots))
                self.slots.append(Slot(name, _role(value), value))
            elif keras and isinstance(value, keras.Layer | keras.Variable):
                self._add_guest(name, value)
            elif isinstance(value, tf.Module | Mapping | list | tuple) and id(value) not in above:
                if isinstance(value, tf.Module):
                    self._layers[name] = value
                self._add_members(value, f"{name}.", (*above, id(value)))
            else:
                continue
            keys.append(key)
        self._holders.append((vars(holder) if isinstance(holder, tf.Module) else holder, keys))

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

    def holders(self) -> list[tuple[Any, Collection[Any]]]:
        return self._holders + [holder for _, _, guest in self._guests for holder in guest.holders()]

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        if run.training and not self._guests and not any(map(_takes_training, self._layers.values())):
            raise ArgumentError(
                "training=True needs a module whose __call__ takes `training`, but "
                f"{type(self.model).__name__} has none. Add that argument, or leave training out."
            )
        # A strategy's replicas take turns, and one may wait for another in mid-pass.
        with nullcontext() if tf.distribute.has_strategy() else _lock, ExitStack() as stack:
            if not self.unbuilt:
                stack.enter_context(self._refusing_new_weights())
            guests = [
                (start, stack.enter_context(guest.running(arrays[start : start + len(guest.slots)], run)))
                for _, start, guest in self._guests
            ]
            if run.training is not None or run.on_layer is not None:
                for name, layer in {id(m): (n, m) for n, m in reversed(self._layers.items())}.values():
                    if callable(layer):
                        stack.enter_context(_intercepting(name, layer, run))
            variables = {position: self.slots[position].origin for position in self._variables}
            undo = stack.enter_context(Undo(variables))
            for position, variable in variables.items():
                if arrays[position] is not variable:
                    variable.assign(arrays[position])

            def state() -> dict[int, Array]:
                written = undo.written() if run.keeps_state else []
                new = {p: undo.read(p) for p in written if self.slots[p].role != "weight"}
                return new | {start + p: value for start, guest in guests for p, value in guest.state().items()}

            yield Running(self.model, state)
        _have_run[id(self.model)] = self.model

    @contextmanager
    def _refusing_new_weights(self) -> Iterator[None]:
        made = []

        def create(next_creator: Any, **options: Any) -> Any:
            made.append(True)
            return next_creator(**options)

        with tf.variable_creator_scope(create):
            yield
        if made and len(TensorFlowModule(self.model).slots) > len(self.slots):
            raise ArgumentError(
                f"A module's variables must exist before the call, but {type(self.model).__name__} "
                "made new ones during it. Call the module once first."
            )

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        with ExitStack() as stack:
            for _, _, guest in self._guests:
                stack.enter_context(guest.guard(training))
            yield

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return private.with_autograph(model)(*args, **kwargs)


def _role(variable: Any) -> Any:
    """A frozen weight and a running statistic look alike. As "frozen", it can be selected and updated."""
    if not (variable.dtype.is_floating or variable.dtype.is_complex):
        return "state"
    return "weight" if variable.trainable else "frozen"


def _members(holder: Any) -> Any:
    if isinstance(holder, tf.Module):
        return [item for item in vars(holder).items() if not private.is_bookkeeping(item[0])]
    return holder.items() if isinstance(holder, Mapping) else enumerate(holder)


def _takes_training(module: Any) -> bool:
    return callable(module) and "training" in inspect.signature(module.__call__).parameters


@contextmanager
def _intercepting(name: str, module: Any, run: Run) -> Iterator[None]:
    """Gives the module `training`, and the hook its output. Python finds `__call__` on the class alone."""
    kind, call, thread = module.__class__, module.__call__, threading.get_ident()
    signature = inspect.signature(call) if run.training is not None and _takes_training(module) else None
    # A traced function would not run the hooks of the layers inside it.
    inner = getattr(call, "python_function", call) if run.on_layer else call

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return call(*args, **kwargs)
        if signature is not None and "training" not in signature.bind_partial(*args, **kwargs).arguments:
            kwargs["training"] = run.training
        output = inner(*args, **kwargs)
        return run.on_layer(name, module, args, output) if run.on_layer and run.hooks(name) else output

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
