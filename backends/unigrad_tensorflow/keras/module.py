"""A Keras layer, model or bare variable, as the core sees it."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras

from unigrad import cleanup, errors
from unigrad.contract.module import Array, Module, Run, Running, Slot, dotted
from unigrad_tensorflow import patches
from unigrad_tensorflow.keras import names, private
from unigrad_tensorflow.keras import scope as scopes
from unigrad_tensorflow.keras.scope import ON_TENSORFLOW, PassScope
from unigrad_tensorflow.layers import has_new_flag, initialised_in_a_trace, is_users, packed


class KerasModule(Module):
    def __init__(self, model: Any, name: str = "") -> None:
        self.model = model
        self._custom: list[Any] = []
        self._taken_back: dict[int, Array] = {}
        self._flagged: list[int] = []
        if isinstance(model, keras.Variable):
            self._layers = {}
            self.slots = [Slot(name, "weight" if model.trainable else "frozen", model)]
            return
        self.unbuilt_dtype = model.variable_dtype
        self._layers = dict(names.walk(model, name))
        self._custom = list(filter(is_users, self._layers.values()))
        self.slots = [slot for path, layer in self._layers.items() for slot in self._own_slots(path, layer)]
        self.unbuilt = not model.built or not (
            private.has_run(model) or all(layer.built for layer in self._layers.values())
        )

    def _own_slots(self, prefix: str, layer: Any) -> Iterator[Slot]:
        held = {id(holder): (variable, holder, kind) for variable, holder, kind in private.own_variables(layer)}
        if held:
            for name, holder in names.member_names(layer, [holder for _, holder, _ in held.values()]):
                variable, _, kind = held[id(holder)]
                if private.stored_value(variable) is not None:
                    yield Slot(dotted(prefix, name), self._role(variable, kind), variable)
        for metric in private.own_metrics(layer):
            for index, variable in enumerate(metric.variables):
                yield Slot(dotted(prefix, f"{metric.name}.{index}"), "state", variable)

    def _role(self, variable: Any, kind: str) -> Any:
        if variable.trainable:
            return "weight" if self.model.trainable else "frozen"
        return "frozen" if kind == "weight" else kind

    def read(self) -> list[Array]:
        if private.get_stateless_scope() is None:
            return [private.stored_value(slot.origin) for slot in self.slots]
        return [slot.origin.value for slot in self.slots]

    def write(self, values: Mapping[int, Array]) -> Any:
        for position, value in values.items():
            slot = self.slots[position]
            # A seed is a counter, which another thread may have moved on since the pass read it.
            slot.origin.assign(keras.ops.maximum(value, slot.origin.value) if slot.role == "random" else value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        return {name: layer for name, layer in self._layers.items() if name}

    def modes(self) -> Hashable:
        return tuple(part.trainable for part in (*self._layers.values(), *(slot.origin for slot in self.slots)))

    def holders(self) -> Iterator[tuple[Any, Collection[Any]]]:
        return ((children, range(len(children))) for children in map(private.children, self._layers.values()))

    def attributes(self) -> list[dict[str, Any]]:
        return list(map(vars, self._custom))

    def taken_back(self) -> Mapping[int, Array]:
        return self._taken_back

    def flagged(self) -> list[int]:
        return self._flagged

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        scope = PassScope(
            {id(slot.origin): array for slot, array in zip(self.slots, arrays, strict=True)},
            {id(slot.origin) for slot in self.slots if slot.role == "random"},
            {id(layer): name for name, layer in reversed(self._layers.items())},
            run,
            self.unbuilt,
        )
        layers = list(self._layers.values())
        attributes = [own.copy() for own in self.attributes()]
        with cleanup.Block():
            private.keep_thread_state()
            scopes.keep_activations(self._custom)
            if self.unbuilt:
                scopes.build_outside_the_scope(layers)
            if run.training is not None:
                scopes.pass_training_to(layers)
            if run.on_layer is not None:
                scopes.hook([layer for name, layer in self._layers.items() if run.hooks(name)])
            with scope, self._undo(scope) as undo:
                yield Running(self.model, lambda: self._new_state(scope, undo if run.keeps_state else None))
                if run.sample is not None:
                    self._refuse_batch_statistics(scope, undo)
                if self._custom:
                    self._note_writes(scope, undo, attributes)
        if scope.losses:  # The loss runs next, and may read `model.losses`.
            for layer in layers:
                private.own_losses(layer)[:] = [x for x in scope.losses if private.added_loss(layer, x)]

    def guard(self, training: bool | None) -> AbstractContextManager[Any]:
        return patches.keeping(map(private.own_losses, self._layers.values()))

    def _undo(self, scope: PassScope) -> Any:
        """An inner graph reads and writes past the scope. Weights are kept only then, as that takes time."""
        if not ON_TENSORFLOW:
            return nullcontext()
        from unigrad_tensorflow.undo import Undo, before_functions

        def stored(*roles: str) -> dict[int, Any]:
            return {p: private.stored_value(slot.origin) for p, slot in enumerate(self.slots) if slot.role in roles}

        def before_function(tensors: list[Any], writes: bool) -> None:
            if writes:
                scope.keep_weights()
            for variable in list(scope.assigned.values()):
                if any(private.stored_value(variable).handle is tensor for tensor in tensors):
                    scope.write_through(variable)

        undo = Undo(stored("state"))
        scope.keep_weights = lambda: undo.add(stored("weight", "frozen"))
        before_functions(before_function)
        return undo

    def _new_state(self, scope: PassScope, undo: Any) -> dict[int, Array]:
        state = {position: undo.read(position) for position in undo.written()} if undo else {}
        state = {position: value for position, value in state.items() if self.slots[position].role == "state"}
        return state | {
            position: scope.state_mapping[id(slot.origin)]
            for position, slot in enumerate(self.slots)
            if id(slot.origin) in scope.updated and slot.role in ("state", "random")
        }

    def _note_writes(self, scope: PassScope, undo: Any, attributes: list[dict[str, Any]]) -> None:
        """From these the core tells a layer that has initialised itself."""
        slots = KerasModule(self.model).slots if self.unbuilt and scope.updated else self.slots
        written = {key: scope.state_mapping[key] for key in scope.updated}
        for position, slot in enumerate(self.slots) if scope.written_through else ():
            if id(slot.origin) in scope.written_through and slot.role != "random":
                written[id(slot.origin)] = undo.read(position)
        # State counts even if it is unchanged, since the pass may have been given other values than the model's.
        self._taken_back = {id(s.origin): scope.given[id(s.origin)] for s in self.slots if s.role == "state"}
        kept = {id(slot.origin) for slot in slots if slot.role != "random"}
        self._taken_back |= {key: value for key, value in written.items() if key in kept}
        flagged: set[int] = set()
        for layer, before in zip(self._custom, attributes, strict=True) if written else ():
            own = [v for v, _, kind in private.own_variables(layer) if id(v) in written and kind != "random"]
            if own and (has_new_flag(before, vars(layer)) or any(variable.dtype == "bool" for variable in own)):
                if self.unbuilt and scope.graph and any(variable.trainable for variable in own):
                    raise initialised_in_a_trace(layer)
                flagged.update(map(id, own))
        self._flagged = [position for position, slot in enumerate(self.slots) if id(slot.origin) in flagged]

    def _refuse_batch_statistics(self, scope: PassScope, undo: Any) -> None:
        """A layer moves its running mean exactly when it uses the batch's, however it got its mode."""
        means = {
            id(layer.moving_mean): name or layer.name
            for name, layer in self._layers.items()
            if isinstance(layer, keras.layers.BatchNormalization) and layer.built
        }
        for position, slot in enumerate(self.slots):
            key = id(slot.origin)
            if key in means and (key in scope.updated or (undo and undo.changed(position))):
                raise errors.batch_statistics(means[key])

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 or kwargs:
            takes_list = names.is_graph(model) or isinstance(model, keras.layers.Attention)  # Next comes `mask`.
            args, kwargs = packed(args, kwargs, private.call_parameters(model), takes_list, _input_names(model))
        return model(*args, **kwargs)


def _input_names(model: Any) -> set[str]:
    if not isinstance(model, keras.Function):
        return set()
    return set(model.input) if isinstance(model.input, dict) else {tensor.name for tensor in model.inputs}
