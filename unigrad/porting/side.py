"""One of the two models: its arrays in NumPy, and its layers in the neutral form and in order of execution."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from unigrad import arrays
from unigrad.arguments.dispatch import choose_backend
from unigrad.arguments.models import Models, holder
from unigrad.diagnosis.inspectors import describer_of
from unigrad.diagnosis.recording import Recording, Visit, to_host
from unigrad.porting import form
from unigrad.porting.form import Layer, Piece

ARRAY = "array"  # The kind of a parameter that belongs to no layer with a known layout.


def adapted(model: Any, backend: str | None = None) -> Models:
    chosen = choose_backend(backend, model)
    with chosen.scope(False):
        return Models(chosen, model)


def descriptions(models: Models) -> dict[str, list[Layer]]:
    """As the backends give them, by name. Parents come before their children."""
    nest, natives = holder(models.model), models.layers()
    if any(member.module and not member.name for member in models.members):
        natives = {"": nest, **natives}
    ordered = sorted(natives.items(), key=lambda item: item[0].count(".") + bool(item[0]))
    found = {name: describer_of(models.backend, native).describe(native, nest) for name, native in ordered}
    return {name: found[name] for name in natives if found[name]}


def is_within(name: str, container: str) -> bool:
    return not container or name == container or name.startswith(f"{container}.")


class Side:
    def __init__(self, role: str, models: Models, recording: Recording | None = None) -> None:
        self.role, self.models = role, models
        backend = models.backend
        self.values = [to_host(backend, x if arrays.is_inexact(backend, x) else None) for x in models.read()]
        self.set_recording(recording)
        self.spare: set[int] = set()
        self._origins = {id(slot.origin): position for position, slot in enumerate(models.slots)}
        self.layers = self._in_order(self._layers())

    def set_recording(self, recording: Recording | None) -> None:
        self.recording, self.sequence = recording, recording.visits if recording else []
        self.places = {visit: place for place, visit in enumerate(self.sequence)}
        self.visits: dict[str, list[Visit]] = {}
        for visit in self.sequence:
            self.visits.setdefault(visit.name, []).append(visit)

    def _layers(self) -> list[Layer]:
        layers: list[Layer] = []
        natives, done = self.models.layers(), set()
        for name, described in descriptions(self.models).items():
            own = [layer for layer in (self._resolved(name, layer) for layer in described) if layer]
            slots = frozenset().union(*(layer.slots for layer in own))
            above = {slot for layer in layers if is_within(name, layer.owner) for slot in layer.slots}
            if not slots <= above and (id(natives.get(name)), slots) not in done:  # A shared layer has two names.
                done.add((id(natives.get(name)), slots))
                layers += own
        return layers

    def _resolved(self, owner: str, layer: Layer) -> Layer | None:
        tensors = {}
        for role, pieces in layer.tensors.items():
            found = [piece._replace(source=self._position(owner, piece.source)) for piece in pieces]
            if found := [piece for piece in found if piece.source is not None]:
                tensors[role] = found
            elif "weight" in role:  # It is computed from other parameters, as under weight normalisation.
                return None
        if not tensors:
            return None
        self.spare.update(p for source in layer.spare if (p := self._position(owner, source)) is not None)
        first = next(iter(tensors.values()))[0]
        shape = first.view(self.values[first.source]).shape
        return dataclasses.replace(layer, tensors=tensors, owner=owner, shape=shape, order=self._order(owner))

    def _position(self, owner: str, source: Any) -> int | None:
        if not isinstance(source, str):
            return self._origins.get(id(source))
        name, positions = f"{owner}.{source}" if owner else source, self.models.positions
        if name in positions or self.models.modules:
            return positions.get(name)
        # A function's layers, as in Linen, find their arrays under a collection's name.
        found = sorted((key for key in positions if key.endswith(f".{name}")), key=lambda key: key.count("."))
        shortest = [key for key in found if key.count(".") == found[0].count(".")]
        return positions[found[0]] if len(shortest) == 1 else None

    def _order(self, owner: str) -> int | None:
        if owner in self.visits:
            return self.places[self.visits[owner][0]]
        return None if owner else len(self.sequence)

    def _in_order(self, layers: list[Layer]) -> list[Layer]:
        # Without a run, only the members of a sequential model have a known order.
        if not self.recording and all(step.isdigit() for layer in layers for step in _steps(layer.owner)):
            for order, layer in enumerate(layers):
                layer.order = order
        return sorted(layers, key=form.by_execution)

    def by_call(self, layers: Iterable[Layer]) -> list[Layer]:
        """A layer that runs several times, once for each of them."""
        calls = []
        for layer in layers:
            visits = [] if layer.kind in form.RECURRENT else self.visits.get(layer.owner, [])
            calls += [dataclasses.replace(layer, order=self.places[v], turn=v.turn) for v in visits] or [layer]
        return sorted(calls, key=form.by_execution)

    def visits_of(self, layer: Layer) -> list[Visit]:
        return [visit for visit in self.visits.get(layer.owner, []) if layer.turn in (None, visit.turn)]

    def array(self, slot: int, view: form.View = np.squeeze) -> Layer:
        """A parameter on its own."""
        name = self.models.slots[slot].name
        order = self._order(name.rpartition(".")[0]) if self.recording else None
        shape = view(self.values[slot]).shape
        return Layer(
            ARRAY, {"value": [Piece(slot, view)]}, input=None, output=None, owner=name, shape=shape, order=order
        )

    def floating_slots(self) -> list[int]:
        return [slot for slot, value in enumerate(self.values) if value is not None and slot not in self.spare]


def _steps(name: str) -> list[str]:
    return [step for step in name.split(".") if step not in ("", "layers")]
