"""A Keras 2 layer or model: a `tf.Module` with Keras's names, modes and inputs."""

import inspect
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
import tf_keras

from unigrad import cleanup
from unigrad.contract.module import Array, Run, Running
from unigrad_tensorflow import layers
from unigrad_tensorflow.keras2 import private
from unigrad_tensorflow.modules import TensorFlowModule

Layer, Metric = tf_keras.layers.Layer, tf_keras.metrics.Metric


class Keras2Module(TensorFlowModule):
    def __init__(self, model: Any, name: str = "") -> None:
        self.unbuilt_dtype = model.dtype or "float32"
        self._trainable = set(map(id, model.trainable_weights)) if model.built else set()
        self._state: set[int] = set()
        super().__init__(model, name)
        self._own = [layer for layer in self._layers.values() if isinstance(layer, Layer)]

    def _members(self, holder: Any) -> Any:
        if not isinstance(holder, Layer):
            return super()._members(holder)
        containers: list[Any] = []
        held = _distinct(private.tracked(vars(holder).get(private.TRACKED, []), containers))
        self._holders += [(own, list(own) if isinstance(own, dict) else range(len(own))) for own in containers]
        self._holders.append((vars(holder), vars(holder).keys() & {private.TRACKED}))
        state = private.own_state(holder)
        variables = _distinct([*private.own_weights(holder), *state, *(x for x in held if isinstance(x, tf.Variable))])
        children = [x for x in held if self._is_child(x)]
        given = [layers.given_name(x, private.default_name) if isinstance(x, Layer) else None for x in children]
        members = [
            *layers.member_names(holder, variables, list(map(_variable_name, variables)), by_index=False),
            *layers.member_names(holder, children, given, by_index=isinstance(holder, private.Functional)),
        ]
        for position, metric in enumerate(private.own_metrics(holder)):
            members += [(f"metrics.{position}.{index}", variable) for index, variable in enumerate(metric.variables)]
            state += metric.variables
        self._state.update(map(id, state))
        return members

    def _is_child(self, value: Any) -> bool:
        if isinstance(value, tf_keras.layers.InputLayer | Metric):
            return False
        return isinstance(value, tf.Module) or self._adapter(value) is not None

    def _role(self, variable: Any) -> Any:
        role = super()._role(variable)
        if role == "state" or (id(variable) in self._state and id(variable) not in self._trainable):
            return "state"
        return "weight" if id(variable) in self._trainable else "frozen"

    def _is_state(self, role: str) -> bool:
        return role == "state"

    def _is_lazy(self, name: str, layer: Any) -> bool:
        return not layer.built if isinstance(layer, Layer) else super()._is_lazy(name, layer)

    def _takes_training(self, layer: Any) -> bool:
        return isinstance(layer, Layer) or super()._takes_training(layer)

    def _has_training(self, layer: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if not isinstance(layer, Layer):
            return super()._has_training(layer, call, args, kwargs)
        positional = list(inspect.signature(layer.call).parameters)[: len(args)] if len(args) > 1 else ()
        return "training" in positional or not (kwargs.get("training") is None is private.inherited_training())

    def modes(self) -> Hashable:
        return super().modes(), *(layer.trainable for layer in self._own)

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        with cleanup.Block():
            private.keep_thread_state()
            with super().running(arrays, run) as running:
                yield running

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        with cleanup.Block(), super().guard(training):
            for layer in self._own:
                private.keep_losses(layer)
            yield

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) > 1 or kwargs:
            graph = isinstance(model, private.Functional)
            takes_list = graph or isinstance(model, tf_keras.layers.Attention | tf_keras.layers.AdditiveAttention)
            inputs = (model.input_names or ()) if graph else ()
            args, kwargs = layers.packed(args, kwargs, inspect.signature(model.call).parameters, takes_list, inputs)
        return model(*args, **kwargs)


def _distinct(values: Any) -> list[Any]:
    return list({id(value): value for value in values}.values())


def _variable_name(variable: Any) -> str | None:
    """From `dense/kernel:0`."""
    name = variable.name.rpartition("/")[2].partition(":")[0]
    return None if re.fullmatch(r"(Variable)?(_\d+)?", name) else name
