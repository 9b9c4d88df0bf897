"""A `tf.Module`, as the core sees it. Its variables cannot be swapped, so a pass is undone afterwards."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from unigrad import cleanup, errors
from unigrad.contract.module import Array, Module, Run, Running, Slot, dotted
from unigrad.errors import ArgumentError
from unigrad_tensorflow import layers, private
from unigrad_tensorflow.undo import Undo

_lock = cleanup.Lock()  # A pass changes the module until it is undone.
_have_run: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By id and mode, modules whose last pass wrote no weight. Comparing the values takes time, and these are spared it.
_settled: weakref.WeakValueDictionary[tuple[int, bool | None], Any] = weakref.WeakValueDictionary()


class TensorFlowModule(Module):
    """Subclasses serve Keras 2 and loaded models, which differ in how they list their parts."""

    def __init__(self, model: Any, name: str = "") -> None:
        self.model, self._name = model, name
        self.slots = []
        self._layers: dict[str, Any] = {name: model}
        self._variables: list[int] = []  # The positions of the slots that no guest looks after.
        self._guests: list[tuple[int, Module]] = []  # Parts of another kind, each with its first slot.
        self._holders: list[tuple[Any, Collection[Any]]] = []
        self._taken_back: dict[int, Array] = {}
        self._flagged: list[int] = []
        self._add_members(model, name, (id(model),))
        lazy = id(model) not in _have_run and any(self._is_lazy(*item) for item in self._layers.items())
        self.unbuilt = lazy or any(guest.unbuilt for _, guest in self._guests)

    def _add_members(self, holder: Any, prefix: str, above: tuple[int, ...]) -> None:
        own, keys = vars(holder) if self._is_layer(holder) else holder, []
        for key, value in self._members(holder):
            name = dotted(prefix, str(key))
            if isinstance(value, tf.Variable):
                self._variables.append(len(self.slots))
                self.slots.append(Slot(name, self._role(value), value))
            elif id(value) in above:
                continue
            elif adapter := self._adapter(value):
                self._guests.append((len(self.slots), guest := adapter(value, name)))
                self.slots += guest.slots
            elif self._is_layer(value) or isinstance(value, Mapping | list | tuple):
                if self._is_layer(value):
                    self._layers[name] = value
                self._add_members(value, name, (*above, id(value)))
            else:
                continue
            keys.append(key)
        self._holders.append((own, [key for key in keys if own is holder or key in own]))

    def _adapter(self, value: Any) -> Callable[[Any, str], Module] | None:
        """For a part of another kind than this model."""
        keras, keras2 = sys.modules.get("keras"), sys.modules.get("tf_keras")
        if keras and isinstance(value, keras.Layer | keras.Variable):
            module, name = "keras.module", "KerasModule"
        elif keras2 and isinstance(value, keras2.layers.Layer):
            module, name = "keras2.module", "Keras2Module"
        elif private.is_loaded(value):
            module, name = "saved_models", "LoadedModule"
        else:
            return None
        adapter = getattr(importlib.import_module(f"unigrad_tensorflow.{module}"), name)
        return None if isinstance(self, adapter) else adapter

    def _is_layer(self, value: Any) -> bool:
        return isinstance(value, tf.Module)

    def _members(self, holder: Any) -> Any:
        if self._is_layer(holder):
            return [item for item in vars(holder).items() if not private.is_bookkeeping(item[0])]
        return holder.items() if isinstance(holder, Mapping) else enumerate(holder)

    def _role(self, variable: Any) -> Any:
        """A frozen weight and a running statistic look alike. As "frozen", it can be selected and updated."""
        if not (variable.dtype.is_floating or variable.dtype.is_complex):
            return "state"
        return "weight" if variable.trainable else "frozen"

    def _is_lazy(self, name: str, layer: Any) -> bool:
        """A module does not say whether it is built, but one that is not has no variables."""
        return not any(slot.name.startswith(name and f"{name}.") for slot in self.slots)

    def _takes_training(self, layer: Any) -> bool:
        return callable(layer) and "training" in inspect.signature(layer.__call__).parameters

    def _has_training(self, layer: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the layer's caller has chosen its mode."""
        return "training" in inspect.signature(call).bind_partial(*args, **kwargs).arguments

    def read(self) -> list[Array]:
        arrays = [slot.origin for slot in self.slots]
        for start, guest in self._guests:
            arrays[start : start + len(guest.slots)] = guest.read()
        return arrays

    def write(self, values: Mapping[int, Array]) -> Any:
        for position, value in values.items():
            self.slots[position].origin.assign(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        found = {name: layer for name, layer in self._layers.items() if name}
        for _, guest in self._guests:
            found.update(guest.layers())
        return found

    def modes(self) -> Hashable:
        return tuple(guest.modes() for _, guest in self._guests)

    def holders(self) -> list[tuple[Any, Collection[Any]]]:
        return self._holders + [holder for _, guest in self._guests for holder in guest.holders()]

    def attributes(self) -> list[dict[str, Any]]:
        own = [vars(layer) for layer in self._layers.values() if layers.is_users(layer)]
        return own + [attributes for _, guest in self._guests for attributes in guest.attributes()]

    def taken_back(self) -> Mapping[int, Array]:
        return self._taken_back | {key: x for _, guest in self._guests for key, x in guest.taken_back().items()}

    def flagged(self) -> list[int]:
        return self._flagged + [start + position for start, guest in self._guests for position in guest.flagged()]

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        if run.training and not (self._name or self._guests or any(map(self._takes_training, self._layers.values()))):
            raise ArgumentError(
                "training=True needs a module whose __call__ takes `training`, but "
                f"{type(self.model).__name__} has none. Add that argument, or leave training out."
            )
        with cleanup.Block(), ExitStack() as stack:
            if not tf.distribute.has_strategy():  # Its replicas take turns, and one may wait for another in mid-pass.
                _lock.hold()
            if not self.unbuilt:
                stack.enter_context(self._refusing_new_weights())
            guests = [
                (start, stack.enter_context(guest.running(arrays[start : start + len(guest.slots)], run)))
                for start, guest in self._guests
            ]
            attributes = {name: vars(layer).copy() for name, layer in self._layers.items() if layers.is_users(layer)}
            if run.training is not None or run.on_layer is not None:
                for name, layer in {id(m): (n, m) for n, m in reversed(self._layers.items())}.values():
                    if callable(layer):
                        self._intercept(name, layer, run)
            variables = {position: self.slots[position].origin for position in self._variables}
            undo = stack.enter_context(Undo(variables))
            for position, variable in variables.items():
                if arrays[position] is not variable:
                    variable.assign(arrays[position])

            def state() -> dict[int, Array]:
                written = undo.written() if run.keeps_state else []
                new = {p: undo.read(p) for p in written if self._is_state(self.slots[p].role)}
                return new | {start + p: value for start, guest in guests for p, value in guest.state().items()}

            yield Running(self.model, state)
            if run.sample is not None:
                self._refuse_batch_statistics(undo)
            if attributes:
                self._note_writes(undo, arrays, run, attributes)
        _have_run[id(self.model)] = self.model

    def _is_state(self, role: str) -> bool:
        return role != "weight"

    def _refuse_batch_statistics(self, undo: Undo) -> None:
        """A layer moves its running mean exactly when it uses the batch's, however it got its mode."""
        for position in self._variables:
            name, _, variable = self.slots[position]
            if "moving_mean" in variable.name and undo.changed(position):
                raise errors.batch_statistics(name.rpartition(".")[0] or variable.name)

    def _note_writes(self, undo: Undo, arrays: list[Array], run: Run, attributes: dict[str, dict[str, Any]]) -> None:
        """From these the core tells a layer that has initialised itself."""
        flags = [name for name, before in attributes.items() if layers.has_new_flag(before, vars(self._layers[name]))]
        key, self._taken_back, self._flagged = (id(self.model), run.training), {}, []
        if key in _settled and not flags:
            return
        given = [p for p in self._variables if arrays[p] is not self.slots[p].origin]
        changed = [p for p in undo.written() if p in given or undo.changed(p)]
        self._taken_back = {id(self.slots[p].origin): undo.read(p) for p in changed}
        owners = {p: self.slots[p].name.rpartition(".")[0] for p in changed if p not in given}
        flags += [owner for p, owner in owners.items() if self.slots[p].origin.dtype == tf.bool]
        self._flagged = [p for p, owner in owners.items() if owner in flags]
        if self.unbuilt and tf.inside_function() and any(self.slots[p].role == "weight" for p in self._flagged):
            raise layers.initialised_in_a_trace(self.model)
        if self._flagged or any(self.slots[p].role == "weight" for p in changed):
            _settled.pop(key, None)
        elif not self.unbuilt:
            _settled[key] = self.model

    def _intercept(self, name: str, layer: Any, run: Run) -> None:
        """Until the block ends, gives the layer `training`, and the hook its output."""
        call, thread = layer.__call__, threading.get_ident()
        sets_mode = run.training is not None and self._takes_training(layer)
        # A traced function would not run the hooks of the layers inside it.
        inner = getattr(call, "python_function", call) if run.on_layer else call

        def intercepted(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return call(*args, **kwargs)
            if sets_mode and not self._has_training(layer, call, args, kwargs):
                kwargs["training"] = run.training
            output = inner(*args, **kwargs)
            if not (run.on_layer and run.hooks(name)):
                return output
            replaced = run.on_layer(name, layer, args, output)
            private.keep_masks(output, replaced)
            return replaced

        _replace_call(layer, functools.wraps(call, updated=())(intercepted))

    @contextmanager
    def _refusing_new_weights(self) -> Iterator[None]:
        made = []

        def create(next_creator: Any, **options: Any) -> Any:
            made.append(True)
            return next_creator(**options)

        graph = tf.compat.v1.get_default_graph()
        with cleanup.Block():
            private.add_variable_creator(graph, create)
            yield
        if made and len(type(self)(self.model).slots) > len(self.slots):
            raise ArgumentError(
                f"A module's variables must exist before the call, but {type(self.model).__name__} "
                "made new ones during it. Call the module once first."
            )

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        with ExitStack() as stack:
            for _, guest in self._guests:
                stack.enter_context(guest.guard(training))
            yield

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return private.with_autograph(model)(*args, **kwargs)


def _replace_call(module: Any, call: Callable[..., Any]) -> None:
    """Until the block ends."""
    kind, attributes = module.__class__, vars(module)
    if _INTERCEPTOR in attributes:
        cleanup.later(attributes.update, {_INTERCEPTOR: attributes[_INTERCEPTOR]})
    else:
        cleanup.later(attributes.pop, _INTERCEPTOR, None)
        cleanup.later(object.__setattr__, module, "__class__", kind)
        kind = _intercepted_class(kind)  # Python finds `__call__` on the class alone.
    attributes[_INTERCEPTOR] = call
    object.__setattr__(module, "__class__", kind)


_INTERCEPTOR = "_unigrad_call"


@functools.lru_cache(maxsize=256)
def _intercepted_class(kind: type) -> type:
    call = property(lambda module: vars(module)[_INTERCEPTOR])
    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})
