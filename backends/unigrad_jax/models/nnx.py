"""Flax NNX modules, and Variables on their own. A pass runs on a copy, so the model itself is never touched."""

import functools
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays
from unigrad.contract.module import Module, Run, Running, Slot, dotted
from unigrad.errors import UnsupportedError
from unigrad.keys import Same
from unigrad_jax import closures, nests, private
from unigrad_jax.models.layers import Watcher

_ARRAYS = (jax.Array, np.ndarray)
_CONTAINERS = (list, tuple, dict)
_NODES = (nnx.Variable, nnx.Pytree, *_CONTAINERS, *_ARRAYS)
_PLAIN = (bool, int, float, str, type(None))
_MODES = ("deterministic", "use_running_average", "update_stats", "decode", "training")


class _Pass(NamedTuple):
    """What a pass left in its copy of the model. The core tells from it whether a layer initialises itself."""

    values: dict[int, Array]
    flagged: list[int]


class NnxModule(Module):
    def __init__(self, model: Any) -> None:
        self._model = model
        self.slots = []
        self._owners: list[tuple[Any, Any]] = []  # Where each slot's Variable or bare array hangs.
        self._layers: dict[str, Any] = {}
        self._branches: dict[int, dict[Any, Any]] = {}  # By `id`, the nodes to copy, and their children that lead on.
        self._holders: list[tuple[Any, Collection[Any]]] = []
        self._readers: list[Callable[[], Any]] = []
        self._passes: dict[int, _Pass] = {}  # By thread, the last one of its call. Threads may share a prepared call.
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
        keys = {
            key: child
            for key, child in _children(node)
            if _is_node(child) and self._visit(child, dotted(name, key), (node, key), above)
        }
        if needed := bool(keys) or isinstance(node, nnx.Pytree):
            self._branches[id(node)] = keys
            if isinstance(children := vars(node) if isinstance(node, nnx.Pytree) else node, _CONTAINERS):
                self._holders.append((children, [key for key in keys if not isinstance(children[key], jax.Array)]))
        return needed

    def read(self) -> Arrays:
        arrays = [value if isinstance(value := read(), jax.Array) else jnp.asarray(value) for read in self._readers]
        if self._passes and (last := self._passes.get(threading.get_ident())):
            return [last.values.get(position, array) for position, array in enumerate(arrays)]
        return arrays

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

        @functools.cache
        def written() -> dict[int, Array]:
            changed = {}
            for position, (slot, (owner, key)) in enumerate(zip(self.slots, self._owners, strict=True)):
                is_variable = isinstance(slot.origin, nnx.Variable)
                value = copies[id(slot.origin)].get_raw_value() if is_variable else vars(copies[id(owner)])[key]
                if value is not given[position] and isinstance(value, jax.Array) and position not in keys:
                    changed[position] = value
            return changed

        with watcher.active():
            yield Running(model, lambda: {i: x for i, x in written().items() if self.slots[i].role != "weight"})
        if threading.get_ident() in self._passes:
            self._passes[threading.get_ident()] = self._after(copies, given, written())

    def _after(self, copies: dict[int, Any], given: Arrays, written: dict[int, Array]) -> _Pass:
        written = {i: value for i, value in written.items() if self.slots[i].role != "random"}
        flagged = []
        for i in written:
            owner = self._owners[i][0]
            noted = isinstance(owner, nnx.Pytree) and _new_attributes(owner, copies[id(owner)])
            if owner is not None and (noted or self.slots[i].role == "weight"):
                flagged.append(i)
        for layer in self._own_layers() if flagged else ():  # The core takes them back unless the writes stay too.
            vars(layer).update(_new_attributes(layer, copies[id(layer)]))
        values = {i: given[i] for i, slot in enumerate(self.slots) if slot.role == "state"} | written
        return _Pass({i: value for i, value in values.items() if not isinstance(value, jax.core.Tracer)}, flagged)

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        with cleanup.Block():
            cleanup.later(self._passes.pop, threading.get_ident(), None)
            self._passes[threading.get_ident()] = _Pass({}, [])
            yield

    def flagged(self) -> list[int]:
        last = self._passes.get(threading.get_ident())
        return last.flagged if last else []

    def attributes(self) -> list[dict[str, Any]]:
        return list(map(vars, self._own_layers()))

    def _own_layers(self) -> list[Any]:
        return [self._model, *self._layers.values()] if isinstance(self._model, nnx.Pytree) else []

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
            if not isinstance(node, _NODES):
                names, parts, structure = _opened(node)
                own = {name: copy(child) for name, child in self._branches[id(node)].items()}
                return copies.setdefault(id(node), structure.unflatten(list(map(own.get, names, parts))))
            if isinstance(node, nnx.Pytree):
                copies[id(node)] = private.blank_nnx_copy(node)
                children = vars(copies[id(node)])
            else:
                children = copies[id(node)] = node.copy() if isinstance(node, dict) else list(node)
            for key, child in self._branches[id(node)].items():
                children[key] = bare[id(node), key] if (id(node), key) in bare else copy(child)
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
    if isinstance(node, _CONTAINERS):
        return node.items() if isinstance(node, dict) else enumerate(node)
    return zip(*_opened(node)[:2], strict=True)


def _is_node(value: Any) -> bool:
    """NNX also finds Variables in any other pytree, such as a dataclass or a `FrozenDict`."""
    return isinstance(value, _NODES) or (type(value) not in _PLAIN and jax.tree_util.is_tree_node(type(value)))


def _opened(node: Any) -> tuple[Sequence[str], list[Any], Any]:
    opened = nests.open_nest(node)
    assert opened
    return opened


def _new_attributes(layer: Any, copy: Any) -> dict[str, Any]:
    """The plain attributes that a pass has set on its copy of a layer, such as a flag."""
    own = vars(layer)
    plain = ((name, x) for name, x in vars(copy).items() if type(x) in _PLAIN and name not in _MODES)
    return {name: x for name, x in plain if name not in own or own[name] is not x}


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
