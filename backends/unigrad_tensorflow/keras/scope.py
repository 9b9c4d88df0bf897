"""One pass of Keras models that leaves them as they were."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import keras

from unigrad.contract.module import Run
from unigrad_tensorflow import patches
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


def _around_branches(graph: Any) -> Any:
    while graph and graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph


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
        self.assigned: dict[int, Any] = {}  # The floating variables among them.
        self.keep_weights: Callable[[], None] = lambda: None
        self.written_through: set[int] = set()  # Updates that went to the real variable.
        self.given = dict(arrays)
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
        if key in self.assigned:
            return _as_assigned(self.state_mapping[key], self.given.get(key))
        if key in self.state_mapping:
            return self.state_mapping[key]
        value = None if self.outer is None else self.outer.get_current_value(variable)
        return private.stored_value(variable) if value is None else value

    def write_through(self, variable: Any) -> None:
        """Hand an assigned value on to the real variable, for a function that reads that."""
        key = id(variable)
        if key in self.given and _current_graph() is self.graph:
            self.keep_weights()
            self.written_through.add(key)
            private.assign_past_scope(variable, self.state_mapping[key])
            self.state_mapping[key] = private.stored_value(variable)
            self.updated.remove(key)
            del self.assigned[key]

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        if _current_graph() is not self.graph and private.stored_value(variable) is not None:
            self.keep_weights()
            if _around_branches(_current_graph()) is self.graph:  # A function would hide its next write.
                self.written_through.add(id(variable))
            private.assign_past_scope(variable, value)
        elif id(variable) in self.state_mapping or self.building:
            self.state_mapping[id(variable)] = value
            self.updated.add(id(variable))
            if "float" in variable.dtype:
                self.assigned[id(variable)] = variable
        elif self.outer is not None:
            self.outer.add_update(update)
        elif private.stored_value(variable) is not None:
            private.assign_past_scope(variable, value)
        else:
            self.state_mapping[id(variable)] = value


def _as_assigned(value: Any, given: Any) -> Any:
    """An assignment has no gradient, and what reads the variable afterwards counts towards the variable's own."""
    cut = keras.ops.stop_gradient
    if given is None:
        return cut(value)
    given = keras.ops.convert_to_tensor(given)
    return cut(value) + keras.ops.where(keras.ops.isfinite(given), given - cut(given), keras.ops.zeros_like(given))


def _scopes_of(layer: Any) -> Iterator[PassScope]:
    """This thread's passes that the layer is part of, innermost first."""
    scope = private.get_stateless_scope()
    while isinstance(scope, PassScope):
        if id(layer) in scope.layers:
            yield scope
        scope = scope.outer


def _with_training(layer: Any, native: Any) -> Callable[[], Any]:
    def training() -> bool | None:
        return next((s.run.training for s in _scopes_of(layer) if s.run.training is not None), None)

    return private.with_training(native, training)


def _with_hooks(layer: Any, call: Any) -> Callable[..., Any]:
    def hooked(*args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        for scope in _scopes_of(layer):
            if scope.run.on_layer and scope.run.hooks(name := scope.layers[id(layer)]):
                before, output = output, scope.run.on_layer(name, layer, args, output)
                private.keep_masks(before, output)
        return output

    hooked.__wrapped__ = call  # type: ignore[attr-defined]
    return hooked


# Each of these holds until the block ends, and acts only in this thread's scope.


def pass_training_to(layers: list[Any]) -> None:
    patches.hold([(layer, private.CONTEXT_METHOD, functools.partial(_with_training, layer)) for layer in layers])


def build_outside_the_scope(layers: list[Any]) -> None:
    patches.hold([(layer, private.BUILD_METHOD, private.with_real_variables) for layer in layers])


def keep_activations(layers: list[Any]) -> None:
    """A function that is run again, or traced once for all calls, would miss the scope's weights and seeds."""
    if keras.backend.backend() == "torch":
        from unigrad_torch import repairs

        repairs.keep_activations()
    elif not ON_TENSORFLOW:  # There `backward.py` does so for any function.
        held = [(layer, name) for layer in layers for name, value in vars(layer).items() if private.is_remat(value)]
        patches.hold([private.remat_wrap(_making_no_remat), *((*place, _without_remat) for place in held)])


def _in_pass() -> bool:
    return isinstance(private.get_stateless_scope(), PassScope)


def _making_no_remat(native: Any) -> Any:
    return lambda function: function if _in_pass() else native(function)


def _without_remat(native: Any) -> Any:
    return lambda *args, **kwargs: (native.__wrapped__ if _in_pass() else native)(*args, **kwargs)


def hook(layers: list[Any]) -> None:
    patches.hold([(layer, "call", functools.partial(_with_hooks, layer)) for layer in layers])
