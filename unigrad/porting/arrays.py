"""Pairs the parameters that are left once the layers are paired: position tables, tokens, hand-written layers."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from unigrad.errors import ArgumentError
from unigrad.porting.form import Layer
from unigrad.porting.side import Side


def pair_arrays(sides: tuple[Side, Side], slots: Sequence[list[int]]) -> list[tuple[Layer, Layer]]:
    """All these slots must find a partner, but for buffers that belong to no known layer."""
    homes = [{slot: layer for layer in side.layers for slot in layer.slots} for side in sides]
    free = [{slot: side.array(slot) for slot in own} for side, own in zip(sides, slots, strict=True)]
    pairs = []

    def needed(i: int, slot: int) -> bool:
        return slot in homes[i] or sides[i].models.slots[slot].role != "state"

    def join(ours: int, theirs: int) -> None:
        first, second = free[0][ours], free[1][theirs]
        known = [home for home in (homes[0].get(ours), homes[1].get(theirs)) if home]
        shape = first.shape
        # A shape tells a layer's layout from a hand-written one only for a matrix that is not square.
        unclear = len(shape) > 2 or (len(shape) == 2 and shape[0] == shape[1])
        if len(known) == 2 or (known and known[0].kind != "embedding" and unclear):
            return
        if second.shape != shape:
            if len(shape) != 2 or second.shape != shape[::-1]:
                return
            second = dataclasses.replace(sides[1].array(theirs, lambda array: np.squeeze(array).T), order=second.order)
        pairs.append((first, second))
        del free[0][ours], free[1][theirs]

    def join_unique(key: Callable[[int, Layer], Hashable], buffers: bool = False) -> None:
        keys = [{slot: key(i, x) for slot, x in free[i].items() if buffers or needed(i, slot)} for i in (0, 1)]
        counts, partners = [Counter(own.values()) for own in keys], {key: slot for slot, key in keys[1].items()}
        for slot, found in keys[0].items():
            if found is not None and counts[0][found] == counts[1][found] == 1:
                join(slot, partners[found])

    def rank(i: int, array: Layer, among: Callable[[Layer], Hashable]) -> Hashable:
        """Its place among its like, by when their owners run."""
        alike = [[x.order for s, x in free[j].items() if needed(j, s) and among(x) == among(array)] for j in (0, 1)]
        if len(alike[0]) != len(alike[1]) or any(None in own or len(set(own)) < len(own) for own in alike):
            return None
        return among(array), sorted(order or 0 for order in alike[i]).index(array.order or 0)

    def leaf(array: Layer) -> Hashable:
        return array.owner.rpartition(".")[2], array.shape

    join_unique(lambda i, array: array.owner, buffers=True)
    join_unique(lambda i, array: array.shape)
    join_unique(lambda i, array: leaf(array))
    join_unique(lambda i, array: rank(i, array, leaf))
    join_unique(lambda i, array: rank(i, array, lambda x: x.shape))
    join_unique(lambda i, array: tuple(sorted(array.shape)))
    wanted = {array.shape for i in (0, 1) for slot, array in free[i].items() if needed(i, slot)}
    join_unique(lambda i, array: array.shape if array.shape in wanted else None, buffers=True)

    rest = [list(dict.fromkeys(homes[i].get(s, x) for s, x in free[i].items() if needed(i, s))) for i in (0, 1)]
    if any(rest):
        raise _unpaired(sides, rest)
    return pairs


def _unpaired(sides: tuple[Side, Side], rest: list[list[Layer]]) -> ArgumentError:
    lonely = int(not rest[0])
    layer, other = rest[lonely][0], sides[1 - lonely]
    candidates = rest[1 - lonely] or [own for own in other.layers if own.kind == layer.kind]
    found = (
        f"The {other.role}'s candidates: {_listed(candidates)}." if candidates else f"The {other.role} has none left."
    )
    partner = candidates[0].name if candidates else "..."
    pair = (partner, layer.name) if lonely else (layer.name, partner)
    omit = f"None: [{layer.name!r}]" if lonely else f"{layer.name!r}: None"
    unseen = "" if all(side.recording for side in sides) else " A model could not be run: inputs= may settle it."
    return ArgumentError(
        f"Each layer needs one partner of its kind and shape, but there is no clear one for the {sides[lonely].role}'s "
        f"{_listed(rest[lonely])}. {found} Pair them with mapping={{{pair[0]!r}: {pair[1]!r}}}, "
        f"or leave one out with mapping={{{omit}}}.{unseen}"
    )


def _listed(layers: list[Layer], limit: int = 12) -> str:
    more = f" and {len(layers) - limit} more" if len(layers) > limit else ""
    return ", ".join(map(str, layers[:limit])) + more
