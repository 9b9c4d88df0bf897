"""The models that a pass calls without having been given them, such as a network inside the loss."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, NamedTuple

from unigrad import registry
from unigrad.arguments.models import adapt, holder
from unigrad.call import Call
from unigrad.contract.module import LayerHook, Module, Run
from unigrad.diagnosis.flow import package_of
from unigrad.diagnosis.inspectors import inspector_of
from unigrad.diagnosis.patching import patched

_ENTRIES = ("__call__", "forward", "_wrapped_call_impl")


class Outsider(NamedTuple):
    name: str
    model: Any
    module: Module

    def layers(self) -> dict[str, Any]:
        return {self.name: self.model} | {f"{self.name}.{name}": layer for name, layer in self.module.layers().items()}


def find_outsiders(call: Call) -> list[Outsider]:
    """Runs the loss once under Python's profiling hook, which sees every method call in any framework."""
    backend, found, undo = call.backend, list[Outsider](), ExitStack()
    own = {"": holder(call.models.model), **call.models.layers()}
    known = {id(layer): layer for layer in own.values()}
    # Where the model runs as a copy, its own layers cannot be told from others, and only the loss is searched.
    searching = not (backend.immutable and call.models.modules)

    def profile(frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if event != "call" or not searching or code.co_name not in _ENTRIES or not code.co_argcount:
            return
        model = frame.f_locals.get(code.co_varnames[0])
        if id(model) not in known and registry.owner(model) == backend.name:
            known[id(model)] = model
            if (module := adapt(backend, model, call.data.like)) and module.slots:
                name = _variable_name(model, frame) or type(model).__name__
                while name in own or any(name == outsider.name for outsider in found):
                    name += "'"
                found.append(Outsider(name, model, module))
                known.update((id(layer), layer) for layer in module.layers().values())
                held = enumerate(zip(module.slots, module.read(), strict=True))
                state = {i: backend.snapshot(array) for i, (slot, array) in held if slot.role == "state"}
                if state and module.mutable and not backend.immutable:
                    undo.callback(module.write, state)

    loss, before = call.loss, sys.getprofile()

    def searched_loss(*args: Any) -> Any:
        nonlocal searching
        searching = True
        return loss(*args)

    # An error comes again in the recorded pass.
    with undo, patched(call, "loss", searched_loss if callable(loss) else loss), suppress(Exception):
        sys.setprofile(profile)
        try:
            call.loss_pass(call.point)
        finally:
            sys.setprofile(before if callable(before) else None)
    return found


def _variable_name(model: Any, frame: FrameType | None) -> str | None:
    """What the nearest caller calls the model: a variable, or an attribute that its code reads."""
    while frame := frame and frame.f_back:
        variables = {name: frame.f_globals.get(name) for name in frame.f_code.co_names} | frame.f_locals
        attributes = getattr(variables.get("self"), "__dict__", {})
        if variables.get("self") is not model and not _is_wrapper(frame):
            for name, value in (variables | attributes).items():
                if value is model:
                    return name
    return None


def _is_wrapper(frame: FrameType) -> bool:
    package = package_of(frame)
    return any(package in (*plugin.packages, *plugin.guests) for plugin in registry.plugins().values())


@contextmanager
def watching(call: Call, outsiders: Sequence[Outsider], on_layer: LayerHook) -> Iterator[None]:
    """Hooks the outsiders' layers through their classes, the one way that works in every framework."""
    inspector = inspector_of(call.backend)
    layers = [(name, layer) for outsider in outsiders for name, layer in outsider.layers().items() if callable(layer)]
    names, level = {id(layer): name for name, layer in reversed(layers)}, inspector.level()

    def hooked(kind: type, native: Callable[..., Any]) -> Callable[..., Any]:
        def call_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
            output = native(layer, *args, **kwargs)
            if type(layer) is not kind or id(layer) not in names:
                return output
            return inspector.unmapped(level, functools.partial(on_layer, names[id(layer)], layer), args, output)

        return call_layer

    with ExitStack() as stack:
        for _, _, module in outsiders:
            if module.mutable:  # Its statistics stay, and a compiled one runs layer by layer.
                stack.enter_context(module.guard(None))
                stack.enter_context(module.running(module.read(), Run(on_layer=lambda *call: call[-1])))
        for kind, native in {type(layer): type(layer).__call__ for _, layer in layers}.items():
            stack.enter_context(patched(kind, "__call__", hooked(kind, native)))
        if callable(call.loss) and (ambient := call.backend.adapt_function(call.loss)):
            stack.enter_context(patched(call, "loss", _seeing(call.loss, ambient, on_layer)))
        yield


def _seeing(loss: Callable[..., Any], ambient: Module, on_layer: LayerHook) -> Callable[..., Any]:
    """For layers that exist only while they run, as Linen's do."""

    def run(*args: Any) -> Any:
        with ambient.running([], Run(on_layer=lambda name, *call: on_layer(f"loss.{name}", *call))):
            return loss(*args)

    return run
