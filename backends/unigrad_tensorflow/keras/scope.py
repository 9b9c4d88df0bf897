"""One pass of Keras models that leaves them as they were."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras

from unigrad.contract.module import Run
from unigrad_tensorflow.keras import private

# Moves a sample's seed far from every seed that a counter or a neighbouring layer reaches.
_SEED_STRIDE = 1_640_531_527


ON_TENSORFLOW = keras.backend.backend() == "tensorflow"


def _current_graph() -> Any:
    """No tensor can leave an inner graph, and a `tf.function` keeps its trace: there the real variables serve."""
    if not ON_TENSORFLOW:
        return None
    tf = sys.modules["tensorflow"]
    return tf.compat.v1.get_default_graph() if tf.inside_function() else None


class PassScope(keras.StatelessScope):
    """Stands in for one model's variables and catches its updates. All other variables work as outside."""

    def __init__(
        self, arrays: dict[int, Any], seeds: set[int], layers: dict[int, str], run: Run, building: bool
    ) -> None:
        super().__init__(collect_losses=True)
        self.state_mapping, self.layers, self.run = arrays, layers, run
        self.building = building  # A pass that only makes the weights keeps no update at all.
        self.seeds, self.graph = seeds, _current_graph()
        self.unshifted_seeds = set() if run.sample is None else set(seeds)
        self.updated: set[int] = set()
        self.outer = private.get_stateless_scope()
        if isinstance(self.outer, PassScope):
            self.losses: list[Any] = self.outer.losses

    def get_current_value(self, variable: Any) -> Any:
        key, graph = id(variable), _current_graph()
        if graph is not self.graph and graph and (key in self.seeds or not graph.is_control_flow_graph):
            return private.stored_value(variable)
        if key in self.unshifted_seeds:
            self.unshifted_seeds.remove(key)
            stride = keras.ops.convert_to_tensor([_SEED_STRIDE, 0], variable.dtype)
            self.state_mapping[key] = self.state_mapping[key] + keras.ops.cast(self.run.sample, variable.dtype) * stride
        if key in self.state_mapping:
            return self.state_mapping[key]
        value = None if self.outer is None else self.outer.get_current_value(variable)
        return private.stored_value(variable) if value is None else value

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        if _current_graph() is not self.graph and private.stored_value(variable) is not None:
            private.assign_past_scope(variable, value)
        elif id(variable) in self.state_mapping or self.building:
            self.state_mapping[id(variable)] = value
            self.updated.add(id(variable))
        elif self.outer is not None:
            self.outer.add_update(update)
        elif private.stored_value(variable) is not None:
            private.assign_past_scope(variable, value)
        else:
            self.state_mapping[id(variable)] = value


def _scopes_of(layer: Any) -> Iterator[PassScope]:
    """This thread's passes that the layer is part of, innermost first."""
    scope = private.get_stateless_scope()
    while isinstance(scope, PassScope):
        if id(layer) in scope.layers:
            yield scope
        scope = scope.outer


def _with_training(layer: Any) -> Callable[[], Any]:
    def training() -> bool | None:
        return next((s.run.training for s in _scopes_of(layer) if s.run.training is not None), None)

    return private.with_training(layer, training)


def _with_hooks(layer: Any) -> Callable[..., Any]:
    call = layer.call

    def hooked(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        for scope in _scopes_of(layer):
            if scope.run.on_layer and scope.run.hooks(name := scope.layers[id(layer)]):
                before, output = output, scope.run.on_layer(name, layer, args, output)
                private.keep_masks(before, output)
        return output

    hooked.__wrapped__ = call  # type: ignore[attr-defined]
    return hooked


_lock = threading.Lock()
_users: Counter[tuple[int, str]] = Counter()
_originals: dict[tuple[int, str], Any] = {}


@contextmanager
def _overriding(layers: list[Any], method: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """Gives each layer its own `method` while any thread needs it. It acts only in that thread's scope."""
    done = []
    try:
        with _lock:
            for layer in layers:
                key = id(layer), method
                if not _users[key]:
                    _originals[key] = vars(layer).get(method)
                    vars(layer)[method] = make(layer)
                _users[key] += 1
                done.append(layer)
        yield
    finally:
        with _lock:
            for layer in done:
                key = id(layer), method
                _users[key] -= 1
                if not _users[key]:
                    del _users[key], vars(layer)[method]
                    if (original := _originals.pop(key)) is not None:
                        vars(layer)[method] = original


def training_reaches(layers: list[Any]) -> Any:
    return _overriding(layers, private.CONTEXT_METHOD, _with_training)


def building_outside(layers: list[Any]) -> Any:
    return _overriding(layers, private.BUILD_METHOD, private.with_real_variables)


def hooks_reach(layers: list[Any]) -> Any:
    return _overriding(layers, "call", _with_hooks)
