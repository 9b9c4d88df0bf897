"""A Keras layer, model or bare variable, as the core sees it."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from unigrad import errors
from unigrad.contract.module import Array, Module, Run, Running, Slot
from unigrad_tensorflow.keras import names, private
from unigrad_tensorflow.keras.scope import PassScope, hooks_reach, training_reaches


class KerasModule(Module):
    def __init__(self, model: Any, name: str = "") -> None:
        self.model = model
        if isinstance(model, keras.Variable):
            self._layers = {}
            self.slots = [Slot(name, "weight" if model.trainable else "frozen", model)]
            return
        self._layers = dict(names.walk(model, name))
        self.slots = [slot for path, layer in self._layers.items() for slot in self._own_slots(path, layer)]
        self.unbuilt = not model.built or not (
            private.has_run(model) or all(layer.built for layer in self._layers.values())
        )

    def _own_slots(self, prefix: str, layer: Any) -> Iterator[Slot]:
        held = {
            id(holder): (variable, holder, kind) for variable, holder, kind in private.own_variables(layer)
        }
        if held:
            for name, holder in names.member_names(layer, [holder for _, holder, _ in held.values()]):
                variable, _, kind = held[id(holder)]
                if private.stored_value(variable) is not None:
                    yield Slot(names.join(prefix, name), self._role(variable, kind), variable)
        for metric in private.own_metrics(layer):
            for index, variable in enumerate(metric.variables):
                yield Slot(names.join(prefix, f"{metric.name}.{index}"), "state", variable)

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
            self.slots[position].origin.assign(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        return {name: layer for name, layer in self._layers.items() if name}

    def modes(self) -> Hashable:
        return tuple(
            part.trainable for part in (*self._layers.values(), *(slot.origin for slot in self.slots))
        )

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        if self.unbuilt:  # Keras makes variables only outside a stateless scope.
            yield Running(self.model)
            return
        scope = PassScope(
            {id(slot.origin): array for slot, array in zip(self.slots, arrays, strict=True)},
            {id(slot.origin) for slot in self.slots if slot.role == "random"},
            {id(layer): name for name, layer in reversed(self._layers.items())},
            run,
        )
        with ExitStack() as stack:
            if run.training is not None:
                stack.enter_context(training_reaches(list(self._layers.values())))
            if run.on_layer is not None:
                stack.enter_context(hooks_reach(list(self.layers().values())))
            stack.enter_context(scope)
            yield Running(self.model, lambda: self._new_state(scope))
        if run.sample is not None:
            self._refuse_batch_statistics(scope)

    def _new_state(self, scope: PassScope) -> dict[int, Array]:
        return {
            position: scope.state_mapping[id(slot.origin)]
            for position, slot in enumerate(self.slots)
            if id(slot.origin) in scope.updated and slot.role in ("state", "random")
        }

    def _refuse_batch_statistics(self, scope: PassScope) -> None:
        # The layer moves its running mean exactly when it uses the batch's, however it got its mode.
        for name, layer in self._layers.items():
            if isinstance(layer, keras.layers.BatchNormalization) and layer.built:
                if id(layer.moving_mean) in scope.updated:
                    raise errors.batch_statistics(name or layer.name)

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Where `call` takes one input, several go to it as one list or one dict."""
        if len(args) == 1 and not kwargs:
            return model(*args)
        takes = private.call_parameters(model)
        inputs = [p for p in takes.values() if p.name not in _NOT_INPUTS and p.kind is not p.VAR_KEYWORD]
        if len(inputs) != 1 or inputs[0].kind is inputs[0].VAR_POSITIONAL or inputs[0].name in kwargs:
            return model(*args, **kwargs)
        if args:
            return model(list(args) if len(args) > 1 else args[0], **kwargs)
        named = _input_names(model)
        options = {key: kwargs[key] for key in _NOT_INPUTS if key in kwargs and key not in named}
        return model({key: value for key, value in kwargs.items() if key not in options}, **options)


_NOT_INPUTS = ("training", "mask")


def _input_names(model: Any) -> set[str]:
    if not isinstance(model, keras.Function):
        return set()
    return set(model.input) if isinstance(model.input, dict) else {tensor.name for tensor in model.inputs}
