"""`explain`: the way that the gradient takes."""

from __future__ import annotations

import math
import traceback
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from unigrad.call import Call
from unigrad.diagnosis.closures import find_outsiders, watching
from unigrad.diagnosis.flow import Cut
from unigrad.diagnosis.recording import Recorder, Recording, Subject, Visit, weight_slots
from unigrad.errors import DisconnectedError, check_choice
from unigrad.reports.report import Plot, Report, Row

VANISHING = 1e-6  # Of the largest gradient nearer to the loss.
_FAULTS = ("cut", "unused", "zero", "vanishing", "first NaN", "NaN", "no gradient")


class Explanation(Report):
    kind = "explain"
    columns = ("layer", "type", "gradient_norm", "parameter_gradient_norm", "note")
    plot = Plot("Gradient norm by layer, from the loss back to the inputs", columns[2:4])

    @property
    def cuts(self) -> list[dict[str, Any]]:
        """Each has "by", "file", "line" and "code"."""
        return self.details["cuts"]


def explain(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    training: bool | None = None,
    backend: str | None = None,
) -> Explanation:
    """The layers in the order of the backward pass, with gradient norms, and where it is cut, vanishes or turns NaN.

    Models that the loss calls are listed too. The report is `ok` if it marks nothing but frozen layers.
    """
    check_choice("training", training, (None, True, False))
    return Subject(model, inputs, targets, loss, training, backend).within(lambda call: _explain(call, params))


def follow(call: Call, slots: tuple[int, ...], outsiders: Any = (), **options: Any) -> tuple[Recording, bool]:
    """A recording with its flow, and whether the pass came to its end: some frameworks raise at a cut."""
    recorder = Recorder(call, follow=True)
    try:
        return recorder.backward(slots, around=lambda: watching(call, outsiders, recorder.on_layer), **options), True
    except Exception as error:
        found = error if isinstance(error, DisconnectedError) else call.backend.translate(error)
        recording = recorder.recording
        if not isinstance(found, DisconnectedError) or not recording.flow:
            raise
        if found is not error or not recording.flow.cuts:
            by = (
                "float()"
                if "Python float" in str(found)
                else "NumPy"
                if found is not error
                else "a value outside autograd"
            )
            recording.flow.refused(by, traceback.walk_tb(error.__traceback__))
        for visit in recording.visits:
            visit.outputs = []
        return recording, False


def _explain(call: Call, params: Any) -> Explanation:
    outsiders, slots = find_outsiders(call), weight_slots(call.models, params)
    recording, finished = follow(call, slots, outsiders)
    table = _Table(recording, slots, finished)
    rows = table.rows()
    faults = [row for row in rows if not row["ok"]]
    assert recording.flow
    cuts = [cut for cut in recording.flow.places if (cut.lost and not cut.internal) or cut in table.blamed]

    findings = []
    for name in (outsider.name for outsider in outsiders):
        own = [row for row in rows if row["layer"] == name or row["layer"].startswith(f"{name}.")]
        if own and not any(row["gradient_norm"] for row in own):
            findings.append(f"None of the gradient comes through {name!r}: {own[0]['note'] or 'it is zero there'}.")
    findings += [f"Cut by {cut}{cut.code and ': '}{cut.code}" for cut in cuts]
    if not finished:
        findings.append(f"{call.backend.name} stops at that cut, so there is no backward pass.")
    for status, says in _SUMMARIES.items():
        if names := [row["layer"] for row in rows if row["status"] == status]:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            findings.append(f"{says}: {', '.join(map(repr, dict.fromkeys(names[:5])))}{more}.")
    if table.first_nan_forward:
        findings.append(f"The forward pass is first not finite at {table.first_nan_forward!r}.")
    total = _norm(recording.gradients.values())
    if total is not None:
        findings.append(f"The parameters' gradient has the norm {total:.3g}.")
    value = math.nan if recording.loss is None else float(recording.loss.sum())
    ok = not faults and not cuts and math.isfinite(value)
    title = "The gradient flows through every layer" if ok else "The gradient does not flow everywhere"
    listed = [{"by": cut.by, "file": cut.file, "line": cut.line, "code": cut.code} for cut in cuts]
    details = {"loss": value if finished else None, "gradient_norm": total, "cuts": listed}
    return Explanation(ok, title, findings, rows, details)


_SUMMARIES = {
    "first NaN": "The gradient is first NaN or infinite at",
    "vanishing": "The gradient vanishes at",
    "zero": "The gradient is exactly zero at",
    "unused": "The loss does not use",
    "frozen": "Frozen",
}


class _Table:
    def __init__(self, recording: Recording, slots: tuple[int, ...], finished: bool) -> None:
        assert recording.flow
        self._recording, self._cuts, self._finished = recording, recording.flow.cuts, finished
        self._largest, self._met_nan = 0.0, False
        self.blamed: set[Cut] = set()
        broken = [name for name, value in recording.inputs.items() if not np.isfinite(value).all()]
        broken += [v.name for v in recording.visits if not all(np.isfinite(y).all() for y in v.outputs)]
        broken += ["the loss"] if recording.loss is not None and not np.isfinite(recording.loss).all() else []
        self.first_nan_forward = broken[0] if broken else None
        # Each parameter is listed with the innermost layer around it that ran, or else by itself.
        ran, models = {visit.name for visit in recording.visits}, recording.models
        self._owned: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[int, None] = {}
        for name, slot in models.positions.items():
            if slot in slots or models.slots[slot].role == "frozen":
                steps = name.split(".")
                starts = (0,) if models.modules else (0, 1)  # Linen's names begin with a collection's.
                around = [".".join(steps[start:stop]) for stop in range(len(steps) - 1, 0, -1) for start in starts]
                owner = next((layer for layer in around if layer in ran), None)
                unused = slot in slots and finished and recording.gradients[slot] is None
                if owner is not None:
                    self._owned[owner].append(slot)
                if owner is None or (unused and self._is_reached(owner)):
                    self._loose[slot] = None

    def _is_reached(self, name: str) -> bool:
        return any(g is not None for visit in self._recording.visits if visit.name == name for g in visit.gradients)

    def rows(self) -> list[Row]:
        recording = self._recording
        rows = [self._layer(visit) for visit in reversed(recording.visits)]
        for slot in self._loose:
            entry, norm = recording.models.slots[slot], _norm([recording.gradients.get(slot)])
            judged = (
                self._judge(norm, recording.marks[slot], scaled=False) if slot in recording.marks else ("frozen", "")
            )
            rows.append(_row(entry.name, "parameter", None, norm, *judged))
        for name in recording.inputs:
            norm = _norm([recording.input_gradients.get(name)])
            status, note = self._judge(norm, recording.marks[name])
            if status == "unused" and _norm(recording.gradients.values()):  # Such as a mask, or labels as floats.
                status, note = "", "no gradient"
            rows.append(_row(name, "input", norm, None, status, note))
        return rows

    def _layer(self, visit: Visit) -> Row:
        recording, slots = self._recording, self._owned.get(visit.name, [])
        norm, own = _norm(visit.gradients), _norm(recording.gradients.get(slot) for slot in slots)
        upstream = [cut for cut in self._cuts if cut in visit.history.cuts]
        frozen = bool(slots) and not any(slot in recording.marks for slot in slots)
        if not visit.outputs:
            status, note = "", "its output is out of sight" if self._finished else ""
        elif not visit.history.marks and upstream:  # What arrives here gets no further.
            norm, (status, note) = None, self._blame(upstream)
        elif not visit.history.marks and not (slots and norm is not None and (own is not None or frozen)):
            norm, status, note = None, "", "it depends on nothing that is differentiated"
            paused = [cut for cut in visit.history.cuts if not cut.internal]
            # A value that has left the framework, as an image's new size, may be what it does depend on.
            if leaving := [cut for cut in self._cuts if cut.leaves and cut.number < visit.cuts_before]:
                status, note = self._blame([*paused, *leaving])
            elif paused:
                note += f", and runs under {paused[0].brief}"
        else:
            status, note = self._judge(norm, visit.mark)
        if not status and own is not None and not math.isfinite(own):
            status, note = self._judge(own, 0)
        if frozen:
            status, note = (status, f"{note}; frozen") if status else ("frozen", "")
        name = visit.name if not visit.turn else f"{visit.name} (call {visit.turn + 1})"
        return _row(name, type(visit.layer).__name__, norm, own, status, note)

    def _judge(self, norm: float | None, mark: int, scaled: bool = True) -> tuple[str, str]:
        if not norm:
            if cuts := [cut for cut in self._cuts if cut.lost & mark and (norm is None or not cut.internal)]:
                return self._blame([cut for cut in cuts if not cut.internal] or cuts)
            return ("zero", "") if norm == 0 else ("unused", "") if self._finished else ("no gradient", "")
        if not math.isfinite(norm):
            first, self._met_nan = not self._met_nan, True
            return "first NaN" if first else "NaN", ""
        self._largest = max(self._largest, norm)
        return "vanishing" if scaled and norm < VANISHING * self._largest else "", ""

    def _blame(self, cuts: list[Cut]) -> tuple[str, str]:
        self.blamed.update(cuts)
        return "cut", f"cut by {' and '.join(cut.brief for cut in cuts)}"


def _row(name: str, kind: str, norm: float | None, own: float | None, status: str, note: str) -> Row:
    values = (name, kind, norm, own, note if note and not note.startswith(";") else status + note)
    return dict(zip(Explanation.columns, values, strict=True)) | {"status": status, "ok": status not in _FAULTS}


def _norm(gradients: Iterable[np.ndarray | None]) -> float | None:
    present = [np.abs(gradient).astype(np.float64) for gradient in gradients if gradient is not None]
    return math.sqrt(sum(np.square(gradient).sum() for gradient in present)) if present else None
