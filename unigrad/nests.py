"""Nests: optree's containers, and any other mapping, dataclass or framework container that holds arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree

from unigrad import registry
from unigrad.contract.backend import Arrays, Backend
from unigrad.grads import Grads

_PLAIN = (type(None), bool, int, float, str, np.ndarray)


class Structure(NamedTuple):
    """A nest without its leaves. It is hashable."""

    spec: Any
    opened: tuple[_Opened | None, ...] = ()  # For each of optree's leaves, if any of them was a container.

    @property
    def size(self) -> int:
        return sum(o.inner.size if o else 1 for o in self.opened) if self.opened else self.spec.num_leaves

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        if not self.opened:
            return self.spec.unflatten(leaves)
        remaining = iter(leaves)
        return self.spec.unflatten([o.unflatten(remaining) if o else next(remaining) for o in self.opened])

    def paths(self) -> list[tuple[Any, ...]]:
        paths = list(_paths(self.spec))
        if not self.opened:
            return paths
        return [path + rest for path, o in zip(paths, self.opened, strict=True) for rest in (o.paths() if o else [()])]


@functools.lru_cache(maxsize=64)
def _paths(spec: Any) -> tuple[tuple[Any, ...], ...]:
    return tuple(tuple(getattr(step, "field", step.entry) for step in way) for way in spec.accessors())


class _Opened(NamedTuple):
    keys: tuple[Any, ...]
    builder: Any
    inner: Structure

    def unflatten(self, remaining: Any) -> Any:
        return self.builder.unflatten(self.inner.unflatten([next(remaining) for _ in range(self.inner.size)]))

    def paths(self) -> list[tuple[Any, ...]]:
        return [(self.keys[path[0]], *path[1:]) for path in self.inner.paths()]


class _Record(NamedTuple):
    """Rebuilds a mapping or a dataclass."""

    kind: Any
    keys: tuple[Any, ...]

    def unflatten(self, children: Sequence[Any]) -> Any:
        items = dict(zip(self.keys, children, strict=True))
        if issubclass(self.kind, Mapping):
            by_keyword = dataclasses.is_dataclass(self.kind)
            try:
                return self.kind(**items) if by_keyword else self.kind(items)
            except TypeError:  # A mapping with a constructor of its own.
                return items
        record = object.__new__(self.kind)
        for key, child in items.items():
            object.__setattr__(record, key, child)
        return record


LEAF = Structure(optree.treespec_leaf(none_is_leaf=True))


def flatten(
    nest: Any, backend: Backend | None, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Structure]:
    """`None` is a leaf, and dict keys are sorted."""
    if isinstance(nest, _PLAIN) or (backend and backend.is_array(nest)):
        return [nest], LEAF
    outer, spec = optree.tree_flatten(nest, is_leaf, none_is_leaf=True)
    leaves: list[Any] = []
    opened: list[_Opened | None] = []
    for value in outer:
        closed = isinstance(value, _PLAIN) or (backend and backend.is_array(value)) or (is_leaf and is_leaf(value))
        if not closed and (container := _open(value, backend)):
            keys, children, builder = container
            inner_leaves, inner = flatten(children, backend, is_leaf)
            # A container without arrays, such as a configuration, passes through as the same object.
            if any(isinstance(leaf, np.ndarray) or registry.owner(leaf) for leaf in inner_leaves):
                leaves += inner_leaves
                opened.append(_Opened(tuple(keys), builder, inner))
                continue
        leaves.append(value)
        opened.append(None)
    return leaves, Structure(spec, tuple(opened) if any(opened) else ())


def _open(value: Any, backend: Backend | None) -> tuple[Sequence[Any], list[Any], Any] | None:
    if isinstance(value, Grads):
        return value.open_nest()
    if backend and (container := backend.open_nest(value)):
        return container
    if isinstance(value, Mapping):
        return tuple(value), list(value.values()), _Record(type(value), tuple(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        keys = tuple(field.name for field in dataclasses.fields(value) if hasattr(value, field.name))
        return keys, [getattr(value, key) for key in keys], _Record(type(value), keys)
    return None


class Packer:
    """Carries a nest through a transform that takes only a list of arrays."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def pack(self, nest: Any) -> Arrays:
        leaves, self._structure = flatten(nest, self._backend)
        self._positions = [i for i, leaf in enumerate(leaves) if self._backend.is_array(leaf)]
        self._others = replaced(leaves, self._positions, [None] * len(self._positions))
        return [leaves[i] for i in self._positions]

    def unpack(self, arrays: Arrays) -> Any:
        return self._structure.unflatten(replaced(self._others, self._positions, arrays))


def replaced(values: Sequence[Any], positions: Sequence[int], replacements: Iterable[Any]) -> list[Any]:
    result = list(values)
    for position, replacement in zip(positions, replacements, strict=True):
        result[position] = replacement
    return result


def map_arrays(backend: Backend, fn: Callable[[Arrays], Arrays], nest: Any) -> Any:
    packer = Packer(backend)
    return packer.unpack(fn(packer.pack(nest)))
