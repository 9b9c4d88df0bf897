"""Flax NNX modules, and Variables on their own. A pass runs on a copy, so the model itself is never touched."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from unigrad.contract.backend import Array, Arrays
from unigrad.contract.module import Module, Run, Running, Slot, dotted
from unigrad.errors import UnsupportedError
from unigrad.keys import Same
from unigrad_jax import closures, private
from unigrad_jax.models.layers import Watcher

_ARRAYS = (jax.Array, np.ndarray)
_NODES = (nnx.Variable, nnx.Pytree, list, tuple, dict, *_ARRAYS)
_MODES = ("deterministic", "use_running_average", "update_stats", "decode", "training")


class NnxModule(Module):
    def __init__(self, model: Any) -> None:
        self._model = model
        self.slots = []
        self._owners: list[tuple[Any, Any]] = []  # Where each slot's Variable or bare array hangs.
        self._layers: dict[str, Any] = {}
        self._branches: dict[int, list[Any]] = {}  # By `id`, the nodes to copy, and their keys that lead on.
        self._holders: list[tuple[Any, Collection[Any]]] = []
        self._readers: list[Callable[[], Any]] = []
        self._visit(model, "", (None, None), ())

    def _visit(self, node: Any, name: str, owner: tuple[Any, Any], above: tuple[int, ...]) -> bool:
        """Whether a pass needs its own copy of the node."""
        if isinstance(node, nnx.Variable):
            if _is_array_like(node.get_raw_value(), node, name):
                self.slots.append(Slot(name, _role(node), node))
                self._readers.append(node.get_raw_value)
                self._owners.append(owner)
            return True
        if isinstance(node, _ARRAYS):
            if bare := isinstance(node, jax.Array) and isinstance(owner[0], nnx.Pytree):
                self.slots.append(Slot(name, "state", node))
                self._readers.append(functools.partial(getattr, *owner))
                self._owners.append(owner)
            return bare
        if id(node) in above:
            return True
        if name and isinstance(node, nnx.Module):
            self._layers[name] = node
        above = (*above, id(node))
        keys = [
            key
            for key, child in _children(node)
            if isinstance(child, _NODES) and self._visit(child, dotted(name, key), (node, key), above)
        ]
        if needed := bool(keys) or isinstance(node, nnx.Pytree):
            self._branches[id(node)] = keys
            children = vars(node) if isinstance(node, nnx.Pytree) else node
            self._holders.append((children, [key for key in keys if not isinstance(children[key], jax.Array)]))
        return needed

    def read(self) -> Arrays:
        return [value if isinstance(value := read(), jax.Array) else jnp.asarray(value) for read in self._readers]

    def write(self, values: Mapping[int, Array]) -> Any:
        for position, value in values.items():
            if isinstance(variable := self.slots[position].origin, nnx.Variable):
                variable.set_raw_value(value)
            else:
                setattr(*self._owners[position], value)
        return self._model

    def layers(self) -> Mapping[str, Any]:
        return self._layers

    def modes(self) -> Hashable:
        attributes = map(vars, (self._model, *self._layers.values()) if self._branches else ())
        return tuple([flag for own in attributes for mode in _MODES if mode in own and type(flag := own[mode]) is bool])

    def holders(self) -> list[tuple[Any, Collection[Any]]]:
        return self._holders

    def static(self) -> Hashable:
        if isinstance(self._model, nnx.Variable):
            return self._model.var_type
        return tuple(map(Same, (self._model, *self._layers.values())))

    @contextmanager
    def running(self, arrays: Arrays, run: Run) -> Iterator[Running]:
        held = zip((slot.origin for slot in self.slots), arrays, strict=True)
        closures.own({id(origin): array for origin, array in held if isinstance(origin, nnx.Variable)})
        given = [closures.distinct(array) for array in arrays]
        keys = [
            i for i, slot in enumerate(self.slots) if run.sample is not None and isinstance(slot.origin, nnx.RngKey)
        ]
        for position in keys:
            given[position] = _fold_in(given[position], run.sample[0])  # type: ignore[index]
        copies = self._copy(given)
        model = copies[id(self._model)]
        if run.training is not None and isinstance(model, nnx.Module):
            model.train() if run.training else model.eval()
        watcher = Watcher(run, _mixes_samples)
        if run.on_layer or run.sample is not None:
            first_names = {id(layer): name for name, layer in reversed([("", self._model), *self._layers.items()])}
            for key, name in first_names.items():
                if isinstance(copies[key], nnx.BatchNorm) or (run.hooks(name) and callable(copies[key])):
                    watcher.attach(name, copies[key])

        def state() -> dict[int, Array]:
            changed = {}
            for position, (slot, (owner, key)) in enumerate(zip(self.slots, self._owners, strict=True)):
                if slot.role != "weight" and position not in keys:
                    is_variable = isinstance(slot.origin, nnx.Variable)
                    value = copies[id(slot.origin)].get_raw_value() if is_variable else vars(copies[id(owner)])[key]
                    if value is not given[position] and isinstance(value, jax.Array):
                        changed[position] = value
            return changed

        with watcher.active():
            yield Running(model, state)

    def _copy(self, arrays: Arrays) -> dict[int, Any]:
        """By the `id` of each node, its copy, in a model that holds these arrays."""
        copies: dict[int, Any] = {}
        bare = {}
        for slot, (owner, key), array in zip(self.slots, self._owners, arrays, strict=True):
            if isinstance(slot.origin, nnx.Variable):
                copies.setdefault(id(slot.origin), slot.origin.copy(array))
            else:
                bare[id(owner), key] = array

        def copy(node: Any) -> Any:
            if id(node) in copies:
                return copies[id(node)]
            if isinstance(node, nnx.Variable):
                return copies.setdefault(id(node), node.copy())
            if isinstance(node, nnx.Pytree):
                copies[id(node)] = private.blank_nnx_copy(node)
                children = vars(copies[id(node)])
            else:
                children = copies[id(node)] = node.copy() if isinstance(node, dict) else list(node)
            for key in self._branches[id(node)]:
                children[key] = bare[id(node), key] if (id(node), key) in bare else copy(children[key])
            if isinstance(node, tuple):
                copies[id(node)] = getattr(node, "_make", tuple)(children)
            return copies[id(node)]

        copy(self._model)
        return copies

    def gradient_tree(self, gradients: list[Array | None]) -> Any:
        """A `State` of the `Param`s, as `nnx.grad` gives and `nnx.Optimizer.update` takes."""
        arrays = [old if new is None else new for new, old in zip(gradients, self.read(), strict=True)]
        copy = self._copy(arrays)[id(self._model)]
        return copy if isinstance(copy, nnx.Variable) else nnx.state(copy, nnx.Param)


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, nnx.Pytree):
        return (item for item in vars(node).items() if item[0] not in private.NNX_BOOKKEEPING)
    return node.items() if isinstance(node, dict) else enumerate(node)


def _role(variable: Any) -> Any:
    if isinstance(variable, nnx.Param):
        return "weight" if jnp.issubdtype(jnp.result_type(variable.get_raw_value()), jnp.inexact) else "state"
    return "random" if isinstance(variable, nnx.RngState) else "state"


def _is_array_like(value: Any, variable: Any, name: str) -> bool:
    if isinstance(value, (*_ARRAYS, np.generic)):
        return True
    if not isinstance(variable, nnx.Param) or value is None:
        return False
    if isinstance(value, float | complex | int):
        return True
    raise UnsupportedError(
        f"An nnx.Param must hold one array, but {name!r} holds a {type(value).__name__}. Give each array its own Param."
    )


def _fold_in(key: Array, index: Array) -> Array:
    """Stacked layers hold an array of keys."""
    return jax.vmap(lambda one: _fold_in(one, index))(key) if key.ndim else jax.random.fold_in(key, index)


def _mixes_samples(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(layer, nnx.BatchNorm):
        return False
    asked = kwargs.get("use_running_average", args[1] if len(args) > 1 else None)
    return not (layer.use_running_average if asked is None else asked)
