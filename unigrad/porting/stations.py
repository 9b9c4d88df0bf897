"""The places where two passes can be held against each other, in order of execution."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unigrad.diagnosis.recording import Visit
from unigrad.porting import agreement, form
from unigrad.porting.pairing import Pair
from unigrad.porting.side import ARRAY, Side, is_within

Both = tuple[np.ndarray, np.ndarray]  # The second in the layout of the first.

_PLUMBING = re.compile("dropout|identity|flatten|reshape|permute|pad|input")


@dataclass(eq=False)
class Station:
    """The errors are relative, and `None` where there is nothing to compare."""

    a: str
    b: str
    kind: str
    pair: Pair | None = None
    visits: tuple[Visit, Visit] | None = None
    # A layer without weights may be paired wrongly, so it only narrows down a difference that is found elsewhere.
    decisive: bool = True
    inputs: Both | None = None
    outputs: Both | None = None
    gradients: tuple[np.ndarray | None, np.ndarray | None] | None = None
    views: tuple[form.View, form.View] = (form.same, form.same)  # From the visits' outputs to `outputs`.
    input_error: float | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    parameter_error: float | None = None
    frozen: str | None = None  # The role of the model in which alone this layer is frozen.

    def set_gradients(self, ours: np.ndarray | None, theirs: np.ndarray | None) -> None:
        left, right = self.views
        self.gradients = None if ours is None else left(ours), None if theirs is None else right(theirs)
        self.gradient_error = agreement.error(*self.filled_gradients())

    def filled_gradients(self) -> Both:
        assert self.gradients and self.outputs
        ours, theirs = (np.zeros_like(self.outputs[0]) if g is None else g for g in self.gradients)
        return ours, theirs


def layer_stations(a: Side, b: Side, pairs: list[Pair]) -> list[Station]:
    stations = []
    for pair in pairs:
        visits = list(zip(*(side.visits_of(layer) for side, layer in zip((a, b), pair, strict=True)), strict=False))
        if len(a.visits_of(pair.a)) != len(b.visits_of(pair.b)) or pair.a.output is None or pair.b.output is None:
            visits = []
        kind = "parameter" if pair.a.kind == ARRAY else pair.a.kind
        own = [
            Station(ours.numbered(pair.a.name), theirs.numbered(pair.b.name), kind, pair, (ours, theirs))
            for ours, theirs in visits
        ]
        own = own or [Station(pair.a.name, pair.b.name, kind, pair)]
        _compare_parameters(own[0], a, b)
        stations += own
    stations += _between(a, b, stations)
    for station in stations:
        _compare_values(station, a, b)

    def place(station: Station) -> float:
        if station.visits:
            return a.places[station.visits[0]]
        if station.pair and station.kind == "parameter":  # Before the first layer that may have read it.
            owner = station.a.rpartition(".")[0]
            return next((place - 0.5 for visit, place in a.places.items() if is_within(visit.name, owner)), -1)
        order = station.pair and station.pair.a.order
        return -1 if order is None else order

    return sorted(stations, key=place)


def _compare_values(station: Station, a: Side, b: Side) -> None:
    pair = station.pair
    if station.visits:
        ours, theirs = station.visits
    elif pair and a.visits_of(pair.a) and b.visits_of(pair.b):  # Their inputs may still show.
        ours, theirs = a.visits_of(pair.a)[0], b.visits_of(pair.b)[0]
    else:
        return
    readers = (pair.a.input, pair.b.input) if pair else (form.same, form.same)
    if readers[0] and readers[1] and ours.input is not None and theirs.input is not None:
        first, second = readers[0](ours.input), readers[1](theirs.input)
        if found := agreement.align(first, second, channels=station.kind != "dense", time=True):
            station.inputs, station.input_error = (first, found.view(second)), found.error
    if not station.visits or not ours.outputs or not theirs.outputs:
        return
    left, right = (pair.a.output or form.same, pair.b.output or form.same) if pair else (form.same, form.same)
    first, second = left(ours.outputs[0]), right(theirs.outputs[0])
    found = agreement.align(first, second, channels=station.kind != "dense", time=True)
    if not found and station.kind in form.RECURRENT and {first.ndim, second.ndim} == {2, 3}:  # One gives the last step.
        whole = first if first.ndim == 3 else second
        ends = [
            _last_step(axis) for axis in (1, 0) if whole.shape[1 - axis] == len(second if whole is first else first)
        ]
        for end in sorted(ends, key=lambda end: agreement.error(end(first), end(second)))[:1]:
            left, right, first, second = form.then(left, end), form.then(right, end), end(first), end(second)
            found = agreement.align(first, second, channels=False)
    if not found:
        if station.kind.endswith("convolution"):  # Elsewhere a port may fold axes together or pick a row early.
            station.outputs, station.output_error = (first, second), math.inf
        return
    station.views = left, form.then(right, found.view)
    station.outputs, station.output_error = (first, found.view(second)), found.error
    # A recurrent layer's last step may be read from its sequence or from its state.
    if ours.gradients and theirs.gradients and station.kind not in form.RECURRENT:
        station.set_gradients(ours.gradients[0], theirs.gradients[0])


def _last_step(axis: int) -> form.View:
    return lambda array: array.take(-1, axis) if array.ndim == 3 else array


def _compare_parameters(station: Station, a: Side, b: Side) -> None:
    assert station.pair
    gradients: list[Both] = []
    for role in station.pair.a.tensors:
        if role in form.STATISTICS or role not in station.pair.b.tensors:
            continue
        found, roles = [], []
        for side, layer in zip((a, b), station.pair, strict=True):
            assert side.recording
            piece = layer.tensors[role][0]  # The terms of a sum all have its gradient.
            roles.append(side.models.slots[piece.source].role)
            if piece.source in side.recording.gradients:
                gradient = side.recording.gradients[piece.source]
                found.append(piece.view(np.zeros_like(side.values[piece.source]) if gradient is None else gradient))
        if roles.count("weight") == 1:
            station.frozen = (a, b)[1 - roles.index("weight")].role
        elif len(found) == 2:
            gradients.append((found[0], found[1]))
    if gradients:
        # A gradient that is zero on paper, as that of attention's key bias, is rounding noise in both.
        floor = agreement.typical(*(ours for ours, _ in gradients))
        station.parameter_error = float(np.max([agreement.error(*both, floor) for both in gradients]))
    if station.frozen:
        station.parameter_error = math.inf


def _between(a: Side, b: Side, stations: list[Station]) -> Iterator[Station]:
    """Layers with no known weights, where both models have as many of a kind after the same paired layer."""
    ours, theirs = _stretches(a, stations, 0), _stretches(b, stations, 1)
    for anchor, visits in ours.items():
        others = theirs.get(anchor, [])
        for kind in dict.fromkeys(map(_kind, visits)):
            left, right = ([visit for visit in own if _kind(visit) == kind] for own in (visits, others))
            if len(left) == len(right):
                for x, y in zip(left, right, strict=True):
                    yield Station(x.numbered(x.name), y.numbered(y.name), type(x.layer).__name__, None, (x, y), False)


def _stretches(side: Side, stations: list[Station], i: int) -> dict[Station | None, list[Visit]]:
    anchors = {station.visits[i]: station for station in reversed(stations) if station.visits}
    hidden = [layer.owner for layer in side.layers if layer.kind in form.RECURRENT or layer.part]
    parents = {name[:end] for name in side.visits for end, letter in enumerate(name) if letter == "."}
    skipped = parents | {layer.owner for layer in side.layers}
    stretches: dict[Station | None, list[Visit]] = {}
    anchor = None
    for visit in side.sequence:
        if visit in anchors:
            anchor = anchors[visit]
        elif not (
            visit.name in skipped
            or any(is_within(visit.name, owner) for owner in hidden)
            or _PLUMBING.search(type(visit.layer).__name__.lower())
        ):
            stretches.setdefault(anchor, []).append(visit)
    return stretches


def _kind(visit: Visit) -> str:
    name = type(visit.layer).__name__.lower()
    return next((kind for kind in ("pool", "norm", "add") if kind in name), "other")
