"""Parallel branches may run in any order, so among their layers the order of execution does not decide."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np

from unigrad.porting.form import Layer
from unigrad.porting.side import Side

T = TypeVar("T")

_PROJECTION = re.compile(r"(?:to_|w_?|linear_|proj_)?(q|k|v)(?:uery|ey|alue)?(?:_?(?:proj|dense|lin|linear))?")


def signature(layer: Layer) -> Hashable:
    return layer.kind, layer.shape


def label(layer: Layer) -> str:
    """The last part of its name, with one spelling for attention's projections."""
    leaf = layer.name.rpartition(".")[2].strip("_").lower()
    return found[1] if (found := _PROJECTION.fullmatch(leaf)) else leaf


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


class Wiring:
    """Which layers read the same array, and which read another's output, told from the values in a run."""

    def __init__(self, side: Side) -> None:
        first = {layer.owner: visit for layer in side.layers for visit in side.visits_of(layer)[:1]}
        self._inputs = {owner: _fingerprint(visit.input) for owner, visit in first.items()}
        self._readers = grouped((layer for layer in side.layers if layer.input), self.source)
        shown = [layer for layer in side.layers if layer.owner in first and first[layer.owner].outputs]
        self._makers: dict[Hashable, Layer] = {_fingerprint(first[layer.owner].outputs[0]): layer for layer in shown}

    def source(self, layer: Layer) -> Hashable:
        return self._inputs.get(layer.owner) or layer.name

    def feeder(self, layer: Layer) -> Hashable:
        maker = self._makers.get(self.source(layer))
        return maker and signature(maker)

    def surroundings(self, layer: Layer) -> Hashable:
        maker = self._makers.get(self.source(layer))
        return self._siblings(layer), maker and (signature(maker), self._siblings(maker))

    def _siblings(self, layer: Layer) -> Hashable:
        return frozenset(signature(other) for other in self._readers[self.source(layer)] if other.owner != layer.owner)


def _fingerprint(array: np.ndarray | None) -> int | None:
    telling = array is not None and array.size and np.any(array != array.flat[0])
    return hash(array.tobytes()) if array is not None and telling else None


def partners(ours: list[Layer], theirs: list[Layer], a: Wiring, b: Wiring) -> list[Layer]:
    """`theirs` in the order of `ours`. All are of one kind and shape, and in order of execution."""
    theirs = list(theirs)
    # A shortcut's layers differ from those of the main path by what stands around them.
    for context in (Wiring.surroundings, Wiring.feeder):
        left, right = [context(a, layer) for layer in ours], [context(b, layer) for layer in theirs]
        if Counter(left) == Counter(right):
            places = grouped(range(len(theirs)), right.__getitem__)
            theirs = [theirs[places[key].pop(0)] for key in left]
            break
    # Query, key and value differ only by name.
    for siblings in grouped(range(len(ours)), lambda place: a.source(ours[place])).values():
        named = [place for place in siblings if not label(ours[place]).isdigit()]
        by_label = {label(theirs[place]): theirs[place] for place in named}
        if sorted(by_label) == sorted(label(ours[place]) for place in named):
            for place in named:
                theirs[place] = by_label[label(ours[place])]
    return theirs
