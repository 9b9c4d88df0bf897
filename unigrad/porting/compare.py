"""`compare`: a port's outputs and gradients against the original's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unigrad import nests, registry
from unigrad.arguments.models import holder
from unigrad.diagnosis.check import check
from unigrad.diagnosis.explain import follow
from unigrad.diagnosis.recording import INFERENCE, Subject, to_host, weight_slots
from unigrad.diagnosis.slopes import WRONG
from unigrad.errors import ArgumentError, check_choice
from unigrad.porting import agreement, causes
from unigrad.porting.passes import Passes
from unigrad.porting.stations import Station
from unigrad.reports.report import Plot, Report, Row

_GRADIENT_ONLY = "gradient differs"


class Comparison(Report):
    kind = "compare"
    columns = ("original", "port", "kind", "forward", "gradient", "parameter_gradient", "note")

    @property
    def plot(self) -> Plot:  # type: ignore[override]
        return Plot("Largest relative difference by layer", self.columns[3:6], self.details["tolerance"])

    def stands_out(self, row: Row) -> bool:
        """A difference going forward changes every gradient, which then tells nothing."""
        return not row["ok"] and not (self.first_forward and row["note"] == _GRADIENT_ONLY)

    @property
    def first_forward(self) -> str | None:
        """The original's name for the first layer that differs going forward."""
        return self.details["first_forward"]

    @property
    def first_backward(self) -> str | None:
        return self.details["first_backward"]

    @property
    def cause(self) -> str | None:
        return self.details["cause"]


def compare(
    a: Any,
    b: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    mapping: Mapping[Any, Any] | None = None,
    inputs_b: Any = None,
    targets_b: Any = None,
    loss_b: Any = None,
    training: bool | None = False,
    tolerance: float | None = None,
    backend: str | tuple[str, str] | None = None,
) -> Comparison:
    """Outputs, input and parameter gradients, and each paired layer's activation and gradient, element by element.

    Images are moved to the channel order of `b`. Without a loss, the outputs get random weights. `tolerance` is
    relative, and by default fits the dtype. `backend` names the framework of plain functions: one for both, or a pair.
    """
    check_choice("training", training, (None, True, False))
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"tolerance must be a finite number that is not negative, got {tolerance!r}.")
    if loss is None and loss_b is not None:
        raise ArgumentError("loss_b is the port's form of loss, which was not given. Pass both.")
    mode = INFERENCE if training is False else training
    names = backend if isinstance(backend, tuple | list) else [_framework(model, backend, inputs) for model in (a, b)]
    if len(names) != 2:
        raise ArgumentError(f"backend must be one name or a pair of names, got {backend!r}.")
    original = Subject(a, _on_host(inputs), _on_host(targets), loss, mode, names[0])
    port = dataclasses.replace(original, model=b, loss=loss_b or loss, backend=names[1])
    port = port if targets_b is None else dataclasses.replace(port, targets=_on_host(targets_b))
    with np.errstate(all="ignore"):
        passes = Passes(original, port, _on_host(inputs_b), mapping)
        return _Verdict(passes, agreement.tolerance_of(passes.dtypes) if tolerance is None else tolerance).report()


def _owner(nest: Any) -> str | None:
    leaves = nests.flatten(nest, None, lambda value: bool(registry.owner(value)))[0]
    return next(filter(None, map(registry.owner, leaves)), None)


def _framework(model: Any, named: str | None, inputs: Any) -> str | None:
    return _owner(holder(model)) or named or _owner(inputs)


def _on_host(nest: Any) -> Any:
    if not (name := _owner(nest)):
        return nest
    backend = registry.get(name)
    return nests.map_arrays(backend, lambda arrays: [to_host(backend, array) for array in arrays], nest)


class _Verdict:
    def __init__(self, passes: Passes, tolerance: float) -> None:
        self._passes, self._tolerance, self._slack = passes, tolerance, tolerance * agreement.GRADIENT_SLACK
        self._stations = passes.stations()
        self._notes = list(passes.notes)
        if not self._first(forward=True) and self._first(forward=False):
            pinned = passes.pinned(self._stations)
            if pinned and not any(station.decisive and self._backward(station) for station in pinned):
                self._stations = pinned
                self._notes.append(
                    "Rounding put a value on the other side of a ReLU or a maximum. The gradients shown are those "
                    "with the port's activations set to the original's."
                )

    def _forward(self, station: Station) -> bool:
        return _beyond(station.input_error, self._tolerance) or _beyond(station.output_error, self._tolerance)

    def _backward(self, station: Station) -> bool:
        return _beyond(station.gradient_error, self._slack) or _beyond(station.parameter_error, self._slack)

    def _first(self, forward: bool) -> Station | None:
        differs, suspect = self._forward if forward else self._backward, None
        for station in self._stations if forward else self._stations[::-1]:
            if differs(station):
                suspect = suspect or station
                if station.decisive:
                    return suspect
            elif (station.output_error if forward else station.gradient_error) is not None:
                suspect = None
        return None

    def report(self) -> Comparison:
        a, b, stations = self._passes.a, self._passes.b, self._stations
        forward, backward = self._first(True), self._first(False)
        findings, cause = [], None
        if forward:
            cause = causes.forward_cause(forward, stations[: stations.index(forward)], a, b, self._tolerance)
            findings.append(f"Going forward, the first difference is at {_named(forward)}: {cause}.")
        elif backward:
            cause = self._backward_cause(backward)
            findings.append("The forward passes agree.")
        if backward:
            why = "which may follow from that" if forward else cause
            findings.append(
                f"Going backward, the first difference is at {_named(backward)}{',' if forward else ':'} {why}."
            )
        ok = not forward and not backward
        if ok:
            findings.append(f"Values agree within {self._tolerance:g} and gradients within {self._slack:g}.")
        rows = [
            self._row(station, station is forward, station is backward)
            for station in stations
            if station.decisive
            or station in (forward, backward)
            or not (self._forward(station) or self._backward(station))
        ]
        frameworks = a.models.backend.name, b.models.backend.name
        title = f"The port ({frameworks[1]}) {'matches' if ok else 'differs from'} the original ({frameworks[0]})"
        details = {"first_forward": forward and forward.a, "first_backward": backward and backward.a, "cause": cause}
        return Comparison(ok, title, findings + self._notes, rows, details | {"tolerance": self._tolerance})

    def _row(self, station: Station, first_forward: bool, first_backward: bool) -> Row:
        known = [error for error in (station.input_error, station.output_error) if error is not None]
        firsts = [way for way, first in (("forward", first_forward), ("backward", first_backward)) if first]
        ok = not self._forward(station) and not self._backward(station)
        note = "" if ok else "differs" if self._forward(station) else _GRADIENT_ONLY
        note = f"first {' and '.join(firsts)}" if firsts else note
        errors = (float(np.max(known)) if known else None, station.gradient_error, station.parameter_error)
        return dict(zip(Comparison.columns, (station.a, station.b, station.kind, *errors, note), strict=True)) | {
            "ok": ok
        }

    def _backward_cause(self, station: Station) -> str:
        passes, arrives = self._passes, _beyond(station.gradient_error, self._slack)
        if not arrives and (found := causes.parameter_cause(station, self._stations, passes.a, passes.b)):
            return found
        later: Sequence[Station] = self._stations[self._stations.index(station) + 1 :]
        following = next((other.a for other in later if other.gradient_error is not None), None)
        where = f"on the way back from {following!r}, " if arrives and following else ""
        sides = list(zip((passes.a, passes.b), passes.subjects, strict=True))
        cuts = [self._cuts(subject) for _, subject in sides]
        if len(cuts[0]) != len(cuts[1]):
            more = int(len(cuts[1]) > len(cuts[0]))
            return f"{where}the {sides[more][0].role} has a stop-gradient: {' and '.join(cuts[more])}"
        if found := causes.on_kink(station, self._slack):
            return where + found
        if passes.agree_nearby(self._slack):
            return f"{where}the gradients agree next to this input: it is on a kink, where the conventions differ"
        if not all(np.isfinite(gradient).all() for gradient in station.gradients or () if gradient is not None):
            return f"{where}the gradient turns NaN or infinite; ug.explain shows more"
        relation = causes.gradient_relation(station, self._slack)
        wrong = [side.role for side, subject in sides if self._has_wrong_rule(subject)]
        if wrong:
            found = f"a wrong custom rule: the gradient of the {' and of the '.join(wrong)} fails finite differences"
            return where + found + (f" ({relation})" if relation else "")
        return where + (
            relation or ("the gradient changes" if arrives else "one model may use these weights elsewhere too")
        )

    def _cuts(self, subject: Subject) -> list[str]:
        weigh = None if subject.loss else lambda outputs: list(map(np.ones_like, outputs))
        flow = subject.within(lambda call: follow(call, weight_slots(call.models, None), weigh=weigh))[0].flow
        return [str(cut) for cut in flow.cuts if not cut.internal] if flow else []

    def _has_wrong_rule(self, subject: Subject) -> bool:
        try:
            return any(row["verdict"] == WRONG for row in check(subject).rows)
        except ArgumentError:  # It draws random numbers.
            return False


def _beyond(error: float | None, tolerance: float) -> bool:
    return error is not None and not error <= tolerance


def _named(station: Station) -> str:
    return repr(station.a) if station.a == station.b else f"{station.a!r} (the port's {station.b!r})"
