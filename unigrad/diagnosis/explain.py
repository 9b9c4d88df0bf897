"""`explain`: the way that the gradient takes."""

from __future__ import annotations

import math
import traceback
from collections.abc import Sequence
from typing import Any

from unigrad.call import Call
from unigrad.calls.public import entry_point
from unigrad.diagnosis.closures import Outsider, find_outsiders, watching
from unigrad.diagnosis.layer_table import COLUMNS, LayerTable, joint_norm
from unigrad.diagnosis.recording import Recorder, Recording, Weigh, weight_slots
from unigrad.diagnosis.subject import Subject
from unigrad.errors import DisconnectedError, check_choice
from unigrad.reports.report import Plot, Report

_SUMMARIES = {
    "first NaN": "The gradient is first NaN or infinite at",
    "vanishing": "The gradient vanishes at",
    "zero": "The gradient is exactly zero at",
    "unused": "The loss does not use",
    "frozen": "Frozen",
}


class Explanation(Report):
    kind = "explain"
    columns = COLUMNS
    plot = Plot("Gradient norm by layer, from the loss back to the inputs", columns[2:4])

    @property
    def cuts(self) -> list[dict[str, Any]]:
        """Each has "by", "file", "line" and "code"."""
        return self.details["cuts"]


@entry_point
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


def follow(
    call: Call, slots: tuple[int, ...], outsiders: Sequence[Outsider] = (), weigh: Weigh | None = None
) -> tuple[Recording, bool]:
    """A recording with its flow, and whether the pass came to its end: some frameworks raise at a cut."""
    recorder = Recorder(call, follow=True)
    try:
        return recorder.backward(slots, weigh, lambda: watching(call, outsiders, recorder.on_layer)), True
    except Exception as error:
        found = error if isinstance(error, DisconnectedError) else call.backend.translate(error)
        recording = recorder.recording
        if not isinstance(found, DisconnectedError) or not recording.flow:
            raise
        if found is not error or not recording.flow.cuts:
            native = "float()" if "Python float" in str(found) else "NumPy"
            by = "a value outside autograd" if found is error else native
            recording.flow.refused(by, traceback.walk_tb(error.__traceback__))
        for visit in recording.visits:
            visit.outputs = []
        return recording, False


def _explain(call: Call, params: Any) -> Explanation:
    outsiders, slots = find_outsiders(call), weight_slots(call.models, params)
    recording, finished = follow(call, slots, outsiders)
    table = LayerTable(recording, slots, finished)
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
    total = joint_norm(recording.gradients.values())
    if total is not None:
        findings.append(f"The parameters' gradient has the norm {total:.3g}.")
    value = math.nan if recording.loss is None else float(recording.loss.sum())
    ok = not faults and not cuts and math.isfinite(value)
    title = "The gradient flows through every layer" if ok else "The gradient does not flow everywhere"
    listed = [{"by": cut.by, "file": cut.file, "line": cut.line, "code": cut.code} for cut in cuts]
    details = {"loss": value if finished else None, "gradient_norm": total, "cuts": listed}
    return Explanation(ok, title, findings, rows, details)
