"""The two models' passes, made alike and lined up."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from unigrad import nests
from unigrad.call import Call
from unigrad.contract.backend import Array, Backend
from unigrad.diagnosis.inspectors import inspector_of
from unigrad.diagnosis.recording import Change, Key, Recorder, Recording, weight_slots
from unigrad.diagnosis.subject import Subject
from unigrad.errors import ArgumentError
from unigrad.porting import agreement, form
from unigrad.porting.flattening import unify_flattening
from unigrad.porting.inputs import layouts
from unigrad.porting.pairing import pair_layers
from unigrad.porting.side import Side, adapted
from unigrad.porting.stations import Station, layer_stations


class Passes:
    def __init__(self, original: Subject, port: Subject, inputs_b: Any, mapping: Mapping[Any, Any] | None) -> None:
        self._weights: list[np.ndarray] = []  # Of the original's outputs, in place of a loss.
        self._outputs: list[np.ndarray] = []
        self._moved = inputs_b is not None  # Whether the port may have its channels elsewhere.
        self.a = self._side("original", original)
        assert self.a.recording
        if not any(output.size for output in self.a.recording.outputs):
            raise ArgumentError(
                "There must be something to compare, but the original's output is empty. Pass more data."
            )
        forms = [inputs_b] if self._moved else layouts(original.inputs, self.a, adapted(port.model, port.backend))
        for inputs in forms:
            self._moved = inputs is not original.inputs
            self.subjects = original, _with_inputs(port, inputs, original, self.a.recording)
            try:
                self.b = self._side("port", self.subjects[1])
                break
            except Exception:  # The port may move the channels itself.
                if inputs is forms[-1]:
                    raise
        assert self.b.recording
        self.dtypes = self.a.recording.dtypes | self.b.recording.dtypes
        for side, subject in zip((self.a, self.b), self.subjects, strict=True):
            unify_flattening(side, subject)
        self._pairs = pair_layers(self.a, self.b, mapping)
        self._rearranged = self._moved and inputs_b is None
        self.notes = ["The port got its inputs with the channels moved."] if self._rearranged else []
        if len(self._input_stations(self.a.recording, self.b.recording)) < len(self.a.recording.inputs):
            self.notes.append("Input gradients are compared only where both models get the same values.")
        if len(self.a.recording.integer_outputs) != len(self.b.recording.integer_outputs):
            self.notes.append("Integer outputs are compared only where both models give as many.")

    def _record(self, call: Call, original: bool, changes: Mapping[Key, Change] | None = None) -> Recording:
        weigh = None if call.loss else self._draw if original else self._follow
        slots = weight_slots(call.models, None, frozen=True)
        return Recorder(call, changes=changes, unfuse=True).backward(slots, weigh)

    def _side(self, role: str, subject: Subject) -> Side:
        return subject.within(lambda call: Side(role, call.models, self._record(call, role == "original")))

    def _draw(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        """A plain sum would hide all behind a softmax or a normalisation."""
        random = np.random.default_rng(0)
        self._outputs, self._weights = outputs, [random.standard_normal(output.shape) for output in outputs]
        return self._weights

    def _follow(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        weights = [np.ones(output.shape) for output in outputs]
        for ours, theirs, given, own in zip(self._outputs, outputs, self._weights, weights, strict=False):
            if found := agreement.align(ours, theirs, channels=self._moved and ours.ndim > 2):
                form.put(own, found.view, given)
        return weights

    def stations(self, b: Side | None = None) -> list[Station]:
        b = b or self.b
        ours, theirs = self.a.recording, b.recording
        assert ours and theirs
        stations = [*self._input_stations(ours, theirs), *layer_stations(self.a, b, self._pairs)]
        count = max(len(ours.outputs), len(theirs.outputs))
        for i in range(count):
            both = [own[i] if i < len(own) else np.empty(0) for own in (ours.outputs, theirs.outputs)]
            stations.append(self._plain("output" if count == 1 else f"output {i}", "output", *both))
        if len(ours.integer_outputs) == len(theirs.integer_outputs):
            for i, (x, y) in enumerate(zip(ours.integer_outputs, theirs.integer_outputs, strict=True)):
                name = "integer output" if len(ours.integer_outputs) == 1 else f"integer output {i}"
                stations.append(self._plain(name, "output", x.astype(float), y.astype(float)))
                stations[-1].output_error = math.inf if stations[-1].output_error else 0.0  # They do not round.
        if ours.loss is not None and theirs.loss is not None:
            stations.append(self._plain("loss", "loss", ours.loss, theirs.loss))
            floor = agreement.typical(*ours.outputs)  # A loss may be a sum that cancels.
            stations[-1].output_error = agreement.error(ours.loss.ravel(), theirs.loss.ravel(), floor)
        return stations

    def _plain(self, name: str, kind: str, ours: np.ndarray, theirs: np.ndarray) -> Station:
        station = Station(name, name, kind, outputs=(ours, theirs), output_error=math.inf)
        if found := agreement.align(
            ours, theirs, channels=self._moved and (kind == "input" or ours.ndim > 2), time=kind == "input"
        ):
            station.views, station.outputs = (form.same, found.view), (ours, found.view(theirs))
            station.output_error = found.error
        return station

    def _input_stations(self, ours: Recording, theirs: Recording) -> list[Station]:
        stations, free = [], dict(theirs.inputs)
        for name, value in ours.inputs.items():
            for other in sorted(free, key=lambda other: other != name):
                station = self._plain(name, "input", np.nan_to_num(value), np.nan_to_num(free[other]))
                if station.output_error is not None and station.output_error <= agreement.tolerance_of(self.dtypes):
                    station.b, station.output_error = other, None
                    station.set_gradients(ours.input_gradients[name], theirs.input_gradients[other])
                    stations.append(station)
                    del free[other]
                    break
        return stations

    def pinned(self, stations: list[Station]) -> list[Station] | None:
        """The stations again, with the port's activations set to the original's, which they equal but for rounding."""
        values: dict[Key, np.ndarray] = {}
        for station in stations:
            if station.decisive and station.visits and station.outputs:
                visit = station.visits[1]
                own = values.setdefault((visit.name, visit.turn), visit.outputs[0].copy())
                form.put(own, station.views[1], station.outputs[0])
        if not values:
            return None
        changes = {key: functools.partial(_pin, value) for key, value in values.items()}
        b = copy.copy(self.b)
        b.set_recording(self.subjects[1].within(lambda call: self._record(call, False, changes)))
        again = {(station.a, station.b): station for station in self.stations(b)}
        errors = ("gradients", "gradient_error", "parameter_error")
        return [dataclasses.replace(s, **{e: getattr(again.get((s.a, s.b), s), e) for e in errors}) for s in stations]

    def agree_nearby(self, tolerance: float) -> bool:
        """Whether the gradients agree once the floating inputs have moved a little."""
        original, port = self.subjects
        if (self._moved and not self._rearranged) or not (self.a.recording and self.a.recording.inputs):
            return False
        random, (leaves, structure) = np.random.default_rng(0), nests.flatten(original.inputs, None)
        for i, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray | float) and np.asarray(leaf).dtype.kind == "f":
                step = 0.01 * (agreement.typical(np.asarray(leaf)) or 1) * random.standard_normal(np.shape(leaf))
                leaves[i] = np.asarray(leaf + step, np.asarray(leaf).dtype)
        inputs = structure.unflatten(leaves)
        nearby = copy.copy(self)
        nearby.a, nearby.b = copy.copy(self.a), copy.copy(self.b)
        theirs = layouts(inputs, self.a, self.b.models)[0] if self._rearranged else inputs
        for side, subject, own in ((nearby.a, original, inputs), (nearby.b, port, theirs)):
            record = functools.partial(nearby._record, original=side is nearby.a)
            side.set_recording(dataclasses.replace(subject, inputs=own).within(record))
        errors = [e for s in nearby.stations() if s.decisive for e in (s.gradient_error, s.parameter_error)]
        return all(error is None or error <= tolerance for error in errors)


def _with_inputs(port: Subject, inputs: Any, original: Subject, recording: Recording) -> Subject:
    """Targets that are shaped like an image output move their channels with the inputs."""
    given, targets = original.inputs, port.targets
    arrays = all(isinstance(x, np.ndarray) for x in (given, inputs, targets)) and targets is original.targets
    if arrays and given.shape != inputs.shape and targets.ndim == given.ndim > 2:
        for move in ((1, -1), (-1, 1)):
            if targets.shape == recording.outputs[0].shape and np.moveaxis(given, *move).shape == inputs.shape:
                return dataclasses.replace(port, inputs=inputs, targets=np.moveaxis(targets, *move))
    return dataclasses.replace(port, inputs=inputs)


def _pin(value: np.ndarray, backend: Backend, output: Array) -> Array:
    fixed = inspector_of(backend).stop_gradient(output)
    return output if fixed is None else backend.from_numpy(value, backend.dtype(output), output) + (output - fixed)
