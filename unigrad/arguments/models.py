"""The `model` argument as one list of slots and one way to run them, however many models it holds."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from unigrad import arrays, nests, registry
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.contract.module import LayerHook, Module, Run, Slot, dotted
from unigrad.errors import ArgumentError, ArgumentTypeError
from unigrad.keys import Same, static_key


class Functional:
    """A model given as a function and its parameters: `fn(params, *inputs)`.

    `params` is any nest of arrays or models.
    """

    def __init__(self, fn: Callable[..., Any], params: Any) -> None:
        if not callable(fn):
            raise ArgumentTypeError(
                f"Functional takes a function first and its parameters second, got a {type(fn).__name__} first."
            )
        self.fn = fn
        self.params = params

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(self.params, *args, **kwargs)


def holder(model: Any) -> Any:
    """The nest that holds a model's parameters."""
    if isinstance(model, Functional):
        return model.params
    return model.__self__ if inspect.ismethod(model) and registry.owner(model.__self__) else model


class _Member(NamedTuple):
    """A leaf of the nest that has slots: a model, or without `module` a bare array."""

    leaf: int
    name: str
    module: Module | None
    slots: list[int]  # Its slots, as positions in `Models.slots`.


class Models:
    def __init__(self, backend: Backend, model: Any, like: Array | None = None) -> None:
        self.backend, self.model = backend, model
        self.slots: list[Slot] = []  # A tied array stands once.
        self.positions: dict[str, int] = {}  # Every name, a tied array's later ones too.
        self.members: list[_Member] = []
        self.has_host_doubles = False  # NumPy parameters that the backend has narrowed from float64.
        self._tied: dict[int, int] = {}
        modules: dict[int, Module | None] = {}

        def is_model(value: Any) -> bool:
            if id(value) not in modules:
                modules[id(value)] = adapt(backend, value, like)
            return modules[id(value)] is not None

        nest = holder(model)
        if isinstance(model, Functional):
            self._leaves, self._structure = nests.flatten(nest, backend, is_model)
            names = [".".join(map(str, path)) for path in self._structure.paths()]
        else:
            is_model(nest)
            self._leaves, self._structure, names = [nest], nests.LEAF, [""]
        for index, (leaf, name) in enumerate(zip(self._leaves, names, strict=True)):
            self._enrol(index, name, modules.get(id(leaf)), like)
        self.modules = [member.module for member in self.members if member.module]
        self._ambient = None if self.modules else backend.adapt_function(getattr(model, "fn", model))

    def _enrol(self, index: int, name: str, module: Module | None, like: Array | None) -> None:
        backend, leaf = self.backend, self._leaves[index]
        if module:
            slots = module.slots
            if name:
                slots = [slot._replace(name=dotted(name, slot.name)) for slot in slots]
        else:
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc":
                self._leaves[index] = backend.from_numpy(leaf, leaf.dtype.name, like)
                self.has_host_doubles |= backend.dtype(self._leaves[index]) != leaf.dtype.name
            if not arrays.is_inexact(backend, self._leaves[index]):
                return
            slots = [Slot(name, "frozen" if backend.is_frozen(self._leaves[index], name) else "weight", leaf)]
        self.members.append(_Member(index, name, module, [self._position(slot) for slot in slots]))

    def _position(self, slot: Slot) -> int:
        position = len(self.slots)
        if not (self.backend.immutable and (self.backend.is_array(slot.origin) or type(slot.origin) is np.ndarray)):
            position = self._tied.setdefault(id(slot.origin), position)
        slot = slot if slot.name else slot._replace(name="params")
        if self.positions.setdefault(slot.name, position) != position:
            raise ArgumentError(f"Names must be unique, but two parameters are called {slot.name!r}. Rename one.")
        if position == len(self.slots):
            self.slots.append(slot)
        return position

    def read(self) -> Arrays:
        values: Arrays = [None] * len(self.slots)
        for member in self.members:
            own = member.module.read() if member.module else [self._leaves[member.leaf]]
            for position, value in zip(member.slots, own, strict=True):
                values[position] = value
        return values

    def write(self, values: Mapping[int, Array], mutable_only: bool = False) -> Any:
        """Set slots by position, and return the model: a new one where it is immutable."""
        leaves = list(self._leaves)
        for member in self.members:
            own = {i: values[position] for i, position in enumerate(member.slots) if position in values}
            if own and member.module and (member.module.mutable or not mutable_only):
                leaves[member.leaf] = member.module.write(own)
            elif own and not member.module:
                leaves[member.leaf] = self.backend.write(leaves[member.leaf], own[0])
        if all(new is old for new, old in zip(leaves, self._leaves, strict=True)):
            return self.model
        nest = self._structure.unflatten(leaves)
        if isinstance(self.model, Functional):
            return Functional(self.model.fn, nest)
        return getattr(nest, self.model.__name__) if inspect.ismethod(self.model) else nest

    def layers(self) -> dict[str, Any]:
        layers = dict(self._ambient.layers()) if self._ambient else {}
        for member in self.members:
            if member.module:
                layers |= {member.name: self._leaves[member.leaf]} if member.name else {}
                layers |= {dotted(member.name, name): layer for name, layer in member.module.layers().items()}
        return layers

    def owner(self, position: int) -> Any:
        """The model in the nest that holds this slot."""
        return next(self._leaves[member.leaf] for member in self.members if position in member.slots)

    def modes(self) -> Hashable:
        return tuple(module.modes() for module in self.modules)

    def is_current(self) -> bool:
        """Whether the model still is what was adapted: built, and with the same leaves in its nest."""
        if any(module.unbuilt for module in self.modules):
            return False
        if not isinstance(self.model, Functional):
            return True
        models = {id(self._leaves[member.leaf]) for member in self.members if member.module}
        leaves = nests.flatten(self.model.params, self.backend, lambda value: id(value) in models)[0]
        return len(leaves) == len(self._leaves) and all(map(operator.is_, leaves, self._leaves))

    @functools.cached_property
    def identity(self) -> Hashable:
        """Equal for models that one compiled function can serve."""
        if not self.backend.immutable:
            return tuple(map(Same, (self.model, *self.layers().values(), *(slot.origin for slot in self.slots))))
        members = {member.leaf for member in self.members}
        fixed = tuple(static_key(leaf) for i, leaf in enumerate(self._leaves) if i not in members)
        function = self.model.fn if isinstance(self.model, Functional) else getattr(self.model, "__func__", None)
        function = function or (None if self.modules else self.model)
        statics = tuple(module.static() for module in self.modules)
        return Same(function), self._structure, tuple(self.positions.items()), fixed, statics

    def check_flags(self, training: bool | None, update_state: bool) -> None:
        if training is not None and not self.modules and not self._ambient:
            raise _no_modules(training)
        if update_state and not any(module.mutable for module in self.modules):
            raise ArgumentError(
                "update_state=True needs a mutable module to update, and none is in reach. Pass it in with "
                "ug.Functional(lambda net, x: ..., net); immutable state comes back in value.output."
            )

    def run(
        self, values: Arrays, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[int, Array]]:
        """One forward pass: its output, and the new values of state and random slots."""
        leaves, states = list(self._leaves), []
        with ExitStack() as stack:
            if self._ambient:
                stack.enter_context(self._ambient.running([], run))
            running: dict[int, Any] = {}
            for member in self.members:
                if not member.module:
                    value = values[member.slots[0]]
                    # Where closures are followed by identity, an array that stands twice needs telling apart.
                    leaves[member.leaf] = self.backend.protect(value, True) if self.backend.immutable else value
                    continue
                if id(member.module) not in running:  # One model may stand in the nest twice.
                    hook = _prefixed(member.name, run.on_layer) if run.on_layer else None
                    own = [values[position] for position in member.slots]
                    asked = run._replace(on_layer=hook, hooks_model=run.hooks_model and bool(member.name))
                    context = member.module.running(own, asked)
                    running[id(member.module)], state = stack.enter_context(context)
                    states.append((member.slots, state))
                leaves[member.leaf] = running[id(member.module)]
            output = self._call(self._structure.unflatten(leaves), args, kwargs)
            if self._ambient and run.training is not None and not self._ambient.ran:
                raise _no_modules(run.training)
            return output, {slots[i]: value for slots, state in states for i, value in state().items()}

    def _call(self, nest: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(self.model, Functional):
            return self.backend.traceable(self.model.fn)(nest, *args, **kwargs)
        if not self.modules:
            return self.backend.traceable(self.model)(*args, **kwargs)
        if inspect.ismethod(self.model):
            return self.backend.traceable(self.model.__func__)(nest, *args, **kwargs)
        return self.modules[0].call(nest, args, kwargs)

    def gradient_tree(self, gradients: Mapping[str, Array], leading: int) -> Any:
        gradients = {name: self._native(name, gradient) for name, gradient in gradients.items()}
        pairs = [(gradient, self.slots[self.positions[name]].origin) for name, gradient in gradients.items()]
        if not self.backend.immutable:
            return pairs
        lead = self.backend.shape(pairs[0][0])[:leading]
        full = [
            gradients.get(slot.name) if slot.name in gradients or slot.role in ("state", "random")
            else self.backend.xp.zeros(lead + self.backend.shape(value), dtype=value.dtype)
            for slot, value in zip(self.slots, self.read(), strict=True)
        ]  # fmt: skip
        members = {member.leaf for member in self.members}
        leaves = [
            self.backend.xp.zeros_like(leaf) if i not in members and self.backend.is_array(leaf) else None
            for i, leaf in enumerate(self._leaves)
        ]
        for member in self.members:
            own = [full[position] for position in member.slots]
            leaves[member.leaf] = member.module.gradient_tree(own) if member.module else own[0]
        return pairs if any(leaf is NotImplemented for leaf in leaves) else self._structure.unflatten(leaves)

    def store(self, gradients: Mapping[str, Array]) -> None:
        with self.backend.scope(False):
            for name, gradient in gradients.items():
                self.backend.store(self.slots[self.positions[name]].origin, self._native(name, gradient))

    def _native(self, name: str, gradient: Array) -> Array:
        if not isinstance(gradient, np.ndarray):
            return gradient
        like = self._examples[self.positions[name]]
        device_like = like if self.backend.is_concrete(like) else None
        return self.backend.from_numpy(gradient, self.backend.dtype(like), device_like)

    @functools.cached_property
    def _examples(self) -> Arrays:
        return self.read()


def adapt(backend: Backend, value: Any, like: Array | None) -> Module | None:
    if type(value) in (dict, list, tuple) or backend.is_array(value):
        return None
    guest = registry.guest_of(value)
    return guest.adapt(value, backend) if guest else backend.adapt(value, like)


def _no_modules(training: bool) -> ArgumentError:
    return ArgumentError(
        f"training={training} needs the modules whose mode it sets, but the model is a bare function. "
        "Pass them in: ug.Functional(lambda net, x: ..., net)."
    )


def _prefixed(prefix: str, hook: LayerHook) -> LayerHook:
    return lambda name, layer, args, output: hook(dotted(prefix, name), layer, args, output)
