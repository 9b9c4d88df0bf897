"""Flax Linen, whose layers exist only while `apply` runs. Its variables are a plain nest, which the core handles."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flax import linen

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays
from unigrad.contract.module import Module, Run, Running
from unigrad_jax import private
from unigrad_jax.models.layers import Watcher

# Linen has no mode, only these switches, each with its value in training.
_SWITCHES = {"deterministic": False, "use_running_average": False, "update_stats": True}


class LinenLayers(Module):
    mutable = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._layers: dict[str, Any] = {}
        self.slots = []
        self.ran = False

    def read(self) -> Arrays:
        return []

    def write(self, values: Mapping[int, Array]) -> Any:
        return self._function

    def layers(self) -> Mapping[str, Any]:
        """Those seen so far."""
        return self._layers

    @contextmanager
    def running(self, arrays: Arrays, run: Run) -> Iterator[Running]:
        if run.training is None and run.sample is None and run.on_layer is None:
            yield Running(self._function)
            return
        watcher = Watcher(run, _mixes_samples)
        inside: list[Any] = []
        self.ran = False

        def intercept(method: Callable[..., Any], args: Any, kwargs: dict[str, Any], context: Any) -> Any:
            layer = context.module
            # A subclass's call of `super().__call__` comes here as well.
            if context.method_name != "__call__" or layer.scope is None or (inside and inside[-1] is layer):
                return method(*args, **kwargs)
            self.ran = True
            if name := ".".join(layer.path):
                self._layers[name] = layer
            inside.append(layer)
            try:
                with _in_mode(context, args, kwargs, run.training) as (args, kwargs):
                    return watcher.call(name, layer, method, args, kwargs)
            finally:
                inside.pop()

        with watcher.active():
            # jit's cache knows nothing of the switches: it would serve a trace of the other mode, or keep this one.
            if run.training is not None:
                private.disable_jit()
            private.intercept_linen(intercept)
            yield Running(self._function)


@contextmanager
def _in_mode(context: Any, args: Any, kwargs: dict[str, Any], training: bool | None) -> Iterator[Any]:
    """Sets a layer's switches where they were given: Linen refuses one that is both a field and an argument."""
    if training is None:
        yield args, kwargs
        return
    layer = context.module
    call = inspect.signature(context.orig_method).bind(*args, **kwargs)
    fields = {switch: vars(layer)[switch] for switch in _SWITCHES if isinstance(vars(layer).get(switch), bool)}
    with cleanup.Block():
        cleanup.later(vars(layer).update, fields)
        for switch, in_training in _SWITCHES.items():
            if switch in fields:
                vars(layer)[switch] = in_training == training
            if switch in call.signature.parameters and (switch not in fields or call.arguments.get(switch) is not None):
                call.arguments[switch] = in_training == training
        yield call.args, call.kwargs


def _mixes_samples(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(layer, linen.BatchNorm):
        return False
    asked = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
    return (layer.use_running_average if asked is None else asked) is False
