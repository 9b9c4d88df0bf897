"""A Keras layer, model or bare variable, as the core sees it."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import keras

from unigrad import errors
from unigrad.contract.module import Array, Module, Run, Running, Slot, dotted
from unigrad_tensorflow.keras import names, private
from unigrad_tensorflow.keras.scope import ON_TENSORFLOW, PassScope, building_outside, hooks_reach, training_reaches


class KerasModule(Module):
    def __init__(self, model: Any, name: str = "") -> None:
        self.model = model
        if isinstance(model, keras.Variable):
            self._layers = {}
            self.slots = [Slot(name, "weight" if model.trainable else "frozen", model)]
            return
        self.unbuilt_dtype = model.variable_dtype
        self._layers = dict(names.walk(model, name))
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
            self.slots[position].origin.assign(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        return {name: layer for name, layer in self._layers.items() if name}

    def modes(self) -> Hashable:
        return tuple(part.trainable for part in (*self._layers.values(), *(slot.origin for slot in self.slots)))

    def holders(self) -> Iterator[tuple[Any, Collection[Any]]]:
        return ((children, range(len(children))) for children in map(private.children, self._layers.values()))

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
        with ExitStack() as stack:
            if self.unbuilt:
                stack.enter_context(building_outside(layers))
            if run.training is not None:
                stack.enter_context(training_reaches(layers))
            if run.on_layer is not None:
                stack.enter_context(hooks_reach([layer for name, layer in self._layers.items() if run.hooks(name)]))
            stack.enter_context(scope)
            undo = stack.enter_context(self._undo())
            yield Running(self.model, lambda: self._new_state(scope, undo if run.keeps_state else None))
            if run.sample is not None:
                self._refuse_batch_statistics(scope, undo)
        if scope.losses:  # The loss runs next, and may read `model.losses`.
            for layer in layers:
                private.own_losses(layer)[:] = [x for x in scope.losses if private.added_loss(layer, x)]

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        before = [(losses, losses[:]) for losses in map(private.own_losses, self._layers.values())]
        try:
            yield
        finally:
            for losses, own in before:
                losses[:] = own

    def _undo(self) -> Any:
        """A `tf.function` inside the model writes statistics past the scope."""
        positions = [position for position, slot in enumerate(self.slots) if slot.role == "state"]
        if not (ON_TENSORFLOW and positions):
            return nullcontext()
        from unigrad_tensorflow.undo import Undo

        return Undo({position: private.stored_value(self.slots[position].origin) for position in positions})

    def _new_state(self, scope: PassScope, undo: Any) -> dict[int, Array]:
        state = {position: undo.read(position) for position in undo.written()} if undo else {}
        return state | {
            position: scope.state_mapping[id(slot.origin)]
            for position, slot in enumerate(self.slots)
            if id(slot.origin) in scope.updated and slot.role in ("state", "random")
        }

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
        """Where `call` takes its inputs as one argument, several go to it as one list or one dict."""
        if len(args) > 1 and _takes_a_list(model):
            return model(list(args))
        if kwargs and _takes_a_dict(model, kwargs):
            named = _input_names(model)
            options = {key: kwargs[key] for key in ("training", "mask") if key in kwargs and key not in named}
            return model({key: value for key, value in kwargs.items() if key not in options}, **options)
        return model(*args, **kwargs)


def _takes_a_list(model: Any) -> bool:
    if names.is_graph(model) or isinstance(model, keras.layers.Attention):  # Their second argument is no input.
        return True
    first, *others = private.call_parameters(model).values()
    return first.kind is not first.VAR_POSITIONAL and all(
        other.name == "training" or other.kind in (other.VAR_KEYWORD, other.KEYWORD_ONLY) for other in others[:1]
    )


def _takes_a_dict(model: Any, kwargs: dict[str, Any]) -> bool:
    first, *_ = private.call_parameters(model).values()
    if first.name in _input_names(model):
        return True
    return first.name not in kwargs and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty


def _input_names(model: Any) -> set[str]:
    if not isinstance(model, keras.Function):
        return set()
    return set(model.input) if isinstance(model.input, dict) else {tensor.name for tensor in model.inputs}
