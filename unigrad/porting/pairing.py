"""Which layer of one model is which of the other: by order of execution, kind and shape."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from unigrad.errors import ArgumentError, ArgumentTypeError, no_match
from unigrad.porting import form
from unigrad.porting.arrays import pair_arrays
from unigrad.porting.branches import Wiring, grouped, label, partners, signature
from unigrad.porting.form import Layer
from unigrad.porting.side import Side, is_within


class Pair(NamedTuple):
    a: Layer
    b: Layer


def pair_layers(a: Side, b: Side, mapping: Mapping[Any, Any] | None) -> list[Pair]:
    """Every parameter of both is in a pair, unless `mapping` leaves it out. The pairs are in the order of `a`."""
    if not isinstance(mapping, Mapping | None):
        raise ArgumentTypeError(f"mapping must be a dict from the {a.role}'s names to the {b.role}'s, got {mapping!r}.")
    try:
        return _Pairing(a, b, a.layers, b.layers).complete(mapping or {})
    except ArgumentError as error:
        try:  # One model may call a layer twice where the other has two.
            return _Pairing(a, b, a.by_call(a.layers), b.by_call(b.layers)).complete(mapping or {})
        except ArgumentError:
            raise error from None


class _Pairing:
    def __init__(self, a: Side, b: Side, left: list[Layer], right: list[Layer]) -> None:
        self.sides, self.free = (a, b), (list(left), list(right))
        self.left_out: tuple[set[int], set[int]] = (set(), set())
        self.pairs: list[Pair] = []
        self.wirings = Wiring(a), Wiring(b)

    def complete(self, mapping: Mapping[Any, Any]) -> list[Pair]:
        for key, value in mapping.items():
            self._obey(key, value)
        self._match(*self.free, trusted=False)
        unpaired = []
        for i, side in enumerate(self.sides):
            covered = self.left_out[i].union(*(pair[i].slots for pair in self.pairs))
            unpaired.append([slot for slot in side.floating_slots() if slot not in covered])
        self.pairs += [Pair(*pair) for pair in pair_arrays(self.sides, unpaired)]
        return sorted(self.pairs, key=lambda pair: form.by_execution(pair.a))

    # What the user says

    def _obey(self, key: Any, value: Any) -> None:
        axes = None
        if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], tuple | list):
            value, axes = value
        names = [_names(key), _names(value)]
        parameters = all(
            len(own) == 1 and own[0] in side.models.positions for own, side in zip(names, self.sides, strict=True)
        )
        if axes is not None and not parameters:
            raise ArgumentError(
                f"mapping can order the axes only between two parameters, got {key!r}: {(value, axes)!r}. "
                "Give the parameters' full names, or leave the axes out."
            )
        if key is None or value is None:
            for i in (0, 1):
                self.left_out[i].update(slot for name in names[i] for slot in self._slots(i, name))
                self._withdraw(i, self.left_out[i])
        elif parameters:
            self._obey_for_parameters(names[0][0], names[1][0], axes)
        else:
            chosen = [[layer for name in names[i] for layer in self._take(i, name)] for i in (0, 1)]
            if any(self._match(chosen[0], chosen[1], trusted=True)) or not all(chosen):
                found = [", ".join(map(str, own)) or "no layer with a known layout" for own in chosen]
                raise ArgumentError(
                    f"mapping must pair layers of one kind and shape, but {key!r}: {value!r} pairs {found[0]} with "
                    f"{found[1]}. Correct it, or pair their parameters by name."
                )

    def _obey_for_parameters(self, key: str, value: str, axes: Sequence[int] | None) -> None:
        a, b = self.sides
        slots = a.models.positions[key], b.models.positions[value]
        homes = [[layer for layer in self.free[i] if slots[i] in layer.slots] for i in (0, 1)]
        if axes is None and all(homes):  # Both layouts are known, and are converted as ever.
            return self._obey(homes[0][0].owner, homes[1][0].owner)
        if axes is None and any(all(s in pair[i].slots for i, s in enumerate(slots)) for pair in self.pairs):
            return None
        rank = a.values[slots[0]].ndim
        integers = all(isinstance(axis, int | np.integer) for axis in axes or ())
        if axes is not None and not (integers and sorted(axes) == list(range(rank))):
            raise ArgumentError(f"mapping must give an order of the {rank} axes of {key!r}, got {axes!r}.")
        order = tuple(range(rank) if axes is None else axes)
        pair = Pair(a.array(slots[0], lambda array: np.squeeze(array.transpose(order))), b.array(slots[1]))
        if pair.a.shape != pair.b.shape:
            raise ArgumentError(
                f"mapping must pair parameters of one shape, but pairs {pair.a} with {pair.b}. "
                f"To reorder the axes, write {key!r}: ({value!r}, (1, 0))."
            )
        self.pairs.append(pair)
        for i in (0, 1):
            self._withdraw(i, {slots[i]})
        return None

    def _withdraw(self, i: int, slots: set[int]) -> None:
        self.free[i][:] = [own for layer in self.free[i] if (own := _without(layer, slots))]

    def _slots(self, i: int, name: str) -> set[int]:
        side = self.sides[i]
        slots = {slot for key, slot in side.models.positions.items() if is_within(key, name)}
        slots = slots.union(*(layer.slots for layer in side.layers if is_within(layer.name, name)))
        if not slots:
            known = {*side.models.positions, *(layer.name for layer in side.layers)}
            raise no_match(f"layer or parameter of the {side.role}", name, known)
        return slots

    def _take(self, i: int, name: str) -> list[Layer]:
        self._slots(i, name)
        taken = [layer for layer in self.free[i] if is_within(layer.name, name)]
        self.free[i][:] = [layer for layer in self.free[i] if layer not in taken]
        return taken

    # What can be inferred

    def _match(self, left: list[Layer], right: list[Layer], trusted: bool) -> list[Layer]:
        """Pairs what it can, and returns the rest. `trusted` takes the lists' order for that of execution."""
        if Counter(map(signature, left)) != Counter(map(signature, right)):
            left, right = _split_fused(left, right)
        groups, rest = (grouped(left, signature), grouped(right, signature)), []
        for key in {**groups[0], **groups[1]}:
            ours, theirs = groups[0][key], groups[1][key]
            if len(ours) != len(theirs) or not (trusted or _ordered(ours, theirs)):
                named = {layer.name: layer for layer in theirs}
                found = [Pair(layer, named.pop(layer.name)) for layer in ours if layer.name in named]
                if len(ours) == len(theirs) or not any(step.isdigit() for p in found for step in p.a.name.split(".")):
                    self.pairs += found
                    ours = [layer for layer in ours if not any(layer is pair.a for pair in found)]
                    theirs = [layer for layer in theirs if not any(layer is pair.b for pair in found)]
            if len(ours) != len(theirs):
                rest += ours + theirs
            elif trusted or _ordered(ours, theirs):
                self.pairs += list(map(Pair, ours, theirs if trusted else partners(ours, theirs, *self.wirings)))
            else:
                a, b = self.sides
                raise ArgumentError(
                    f"Layers of one kind and shape are paired by order of execution, but that is not known for "
                    f"{', '.join(map(str, ours))} in the {a.role} and {', '.join(map(str, theirs))} in the {b.role}. "
                    f"Pass inputs= on which they run, or mapping={{{ours[0].name!r}: {theirs[0].name!r}, ...}}."
                )
        return rest


def _names(given: Any) -> list[str]:
    names = [] if given is None else list(given) if isinstance(given, tuple | list) else [given]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentTypeError(f"mapping takes dotted names, lists of them or None, got {given!r}.")
    return names


def _without(layer: Layer, slots: set[int]) -> Layer | None:
    if not layer.slots & slots:
        return layer
    tensors = {role: own for role, own in layer.tensors.items() if not any(piece.source in slots for piece in own)}
    return dataclasses.replace(layer, tensors=tensors, left_out=True) if tensors else None


def _ordered(ours: list[Layer], theirs: list[Layer]) -> bool:
    return len(ours) < 2 or all(layer.order is not None for layer in ours + theirs)


def _split_fused(left: list[Layer], right: list[Layer]) -> tuple[list[Layer], list[Layer]]:
    """Where one dense layer is as wide as several that follow each other in the other model, cut it into those."""
    sides = left, right
    for width in {layer.shape[0] for layer in left if layer.kind == "dense"}:
        queues = [[layer for layer in own if layer.kind == "dense" and layer.shape[0] == width] for own in sides]
        while all(queues):
            wide = int(queues[1][0].shape[1] > queues[0][0].shape[1])
            fused, totals = queues[wide].pop(0), np.cumsum([layer.shape[1] for layer in queues[1 - wide]]).tolist()
            count = totals.index(fused.shape[1]) + 1 if fused.shape[1] in totals else 1
            parts, queues[1 - wide] = queues[1 - wide][:count], queues[1 - wide][count:]
            if count > 1:
                own = list(sides[wide])
                own[own.index(fused) : own.index(fused) + 1] = _cut(fused, parts)
                sides = (sides[0], own) if wide else (own, sides[1])
    return sides


def _cut(fused: Layer, parts: list[Layer]) -> list[Layer]:
    stacked = parts
    if sorted(map(label, parts)) in (["k", "q", "v"], ["k", "v"]):
        stacked = sorted(parts, key=lambda layer: "qkv".index(label(layer)))
    cuts = []
    for part in parts:
        start = sum(layer.shape[1] for layer in stacked[: stacked.index(part)])
        view = form.columns(start, start + part.shape[1])
        tensors = {role: [p._replace(view=form.then(p.view, view)) for p in own] for role, own in fused.tensors.items()}
        output = fused.output and form.then(fused.output, view)
        cuts.append(dataclasses.replace(fused, tensors=tensors, output=output, shape=part.shape, part=label(part)))
    return cuts
