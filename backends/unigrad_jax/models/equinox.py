"""Equinox modules: pytrees whose floating arrays are the parameters."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from unigrad.contract.backend import Array, Arrays
from unigrad.contract.module import Module, Run, Running, Slot, dotted
from unigrad.keys import static_key
from unigrad_jax import closures, nests, private
from unigrad_jax.models.layers import Watcher


class EquinoxModule(Module):
    mutable = False

    def __init__(self, model: Any) -> None:
        self._model = model
        self._leaves, self._structure = jax.tree.flatten(model)
        self._places = [i for i, leaf in enumerate(self._leaves) if _is_array(leaf)]
        names, statistics = _describe(self._structure)
        self.slots = [
            Slot(names[i], "state" if i in statistics or not eqx.is_inexact_array(leaf) else "weight", leaf)
            for i, leaf in ((i, self._leaves[i]) for i in self._places)
        ]

    def read(self) -> Arrays:
        return [slot.origin if isinstance(slot.origin, jax.Array) else jnp.asarray(slot.origin) for slot in self.slots]

    def write(self, values: Mapping[int, Array]) -> Any:
        return self._holding(values, self._leaves)

    def _holding(self, values: Mapping[int, Array | None], others: list[Any]) -> Any:
        leaves = others.copy()
        for position, value in values.items():
            leaves[self._places[position]] = value
        return self._structure.unflatten(leaves)

    def layers(self) -> Mapping[str, Any]:
        found: dict[str, Any] = {}
        _each_layer(_without_jit(self._model), "", found.__setitem__)
        return {name: layer for name, layer in found.items() if name}

    def static(self) -> Hashable:
        """All that is no array: `inference` flags, rates and functions are leaves too."""
        others = (leaf for leaf in self._leaves if not _is_array(leaf))
        return self._structure, tuple(map(static_key, others))

    @contextmanager
    def running(self, arrays: Arrays, run: Run) -> Iterator[Running]:
        model = self.write(dict(enumerate(map(closures.distinct, arrays))))
        watcher = Watcher(run, _mixes_samples)

        def set_up(name: str, layer: Any) -> None:
            if run.training is not None and isinstance(vars(layer).get("inference"), bool):
                vars(layer)["inference"] = not run.training
            refusable = run.sample is not None and isinstance(layer, eqx.nn.BatchNorm)
            if refusable or (run.hooks(name) and callable(layer)):
                watcher.attach(name, layer)

        if run.training is not None or run.on_layer or run.sample is not None:
            model = _without_jit(model)
            _each_layer(model, "", set_up)
        with watcher.active():
            yield Running(model)

    def gradient_tree(self, gradients: list[Array | None]) -> Any:
        """Shaped as `eqx.filter(model, eqx.is_inexact_array)`, which optax is set up with."""
        filled = [
            jnp.zeros_like(slot.origin) if g is None and eqx.is_inexact_array(slot.origin) else g
            for g, slot in zip(gradients, self.slots, strict=True)
        ]
        return self._holding(dict(enumerate(filled)), [None] * len(self._leaves))


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc")


def _name(prefix: str, path: Any) -> str:
    keys = (key for key in map(nests.key_name, path) if key not in private.EQUINOX_WRAPPED)
    return functools.reduce(dotted, keys, prefix)


def _without_jit(tree: Any) -> Any:
    """`filter_jit` keeps its model in pieces, where layers and names do not show."""
    return jax.tree.map(
        lambda node: _without_jit(node.__wrapped__) if private.is_filter_jit(node) else node,
        tree,
        is_leaf=private.is_filter_jit,
    )


class _Place(int):
    """A leaf's index, as distinct from a leaf that is an integer."""


@functools.lru_cache(maxsize=64)
def _describe(structure: Any) -> tuple[Mapping[Any, str], set[int]]:
    """Each leaf's name, and the places of the leaves that are a stateful layer's initial state."""
    numbered = _without_jit(structure.unflatten(map(_Place, range(structure.num_leaves))))
    names = {i: _name("", path) for path, i in jax.tree.leaves_with_path(numbered) if isinstance(i, _Place)}
    nodes = jax.tree.leaves(numbered, is_leaf=lambda node: isinstance(node, eqx.nn.StateIndex))
    states = jax.tree.leaves([node for node in nodes if isinstance(node, eqx.nn.StateIndex)])
    return names, {i for i in states if isinstance(i, _Place)}


def _each_layer(layer: Any, name: str, visit: Callable[[str, Any], None]) -> None:
    below = jax.tree.leaves_with_path(layer, is_leaf=lambda node: node is not layer and isinstance(node, eqx.Module))
    if not type(layer).__module__.startswith(private.EQUINOX_INTERNALS):
        visit(name, layer)
    for path, child in below:
        if isinstance(child, eqx.Module):
            _each_layer(child, _name(name, path), visit)


def _mixes_samples(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not isinstance(layer, eqx.nn.BatchNorm):
        return False
    asked = kwargs.get("inference")
    return not (layer.inference if asked is None else asked)
