"""From two lined-up passes to the report: where they first differ, and why."""

from __future__ import annotations

import numpy as np

from unigrad.diagnosis.check import check
from unigrad.diagnosis.explain import follow
from unigrad.diagnosis.recording import weight_slots
from unigrad.diagnosis.slopes import WRONG
from unigrad.diagnosis.subject import Subject
from unigrad.errors import ArgumentError
from unigrad.porting import causes
from unigrad.porting.agreement import GRADIENT_SLACK, beyond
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


class Verdict:
    def __init__(self, passes: Passes, tolerance: float) -> None:
        self._passes, self._tolerance, self._slack = passes, tolerance, tolerance * GRADIENT_SLACK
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
        return beyond(station.input_error, self._tolerance) or beyond(station.output_error, self._tolerance)

    def _backward(self, station: Station) -> bool:
        return beyond(station.gradient_error, self._slack) or beyond(station.parameter_error, self._slack)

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
        values = (station.a, station.b, station.kind, *errors, note)
        return dict(zip(Comparison.columns, values, strict=True)) | {"ok": ok}

    def _backward_cause(self, station: Station) -> str:
        passes, arrives = self._passes, beyond(station.gradient_error, self._slack)
        if not arrives and (found := causes.parameter_cause(station, self._stations, passes.a, passes.b)):
            return found
        later = self._stations[self._stations.index(station) + 1 :]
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


def _named(station: Station) -> str:
    return repr(station.a) if station.a == station.b else f"{station.a!r} (the port's {station.b!r})"
