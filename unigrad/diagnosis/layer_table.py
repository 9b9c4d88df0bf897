"""The rows of an explanation: what becomes of the gradient at each layer, parameter and input."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from unigrad.diagnosis.flow import Cut
from unigrad.diagnosis.recording import Recording, Visit
from unigrad.reports.report import Row

COLUMNS = ("layer", "type", "gradient_norm", "parameter_gradient_norm", "note")
_VANISHING = 1e-6  # Of the largest gradient nearer to the loss.
_FAULTS = ("cut", "unused", "zero", "vanishing", "first NaN", "NaN", "no gradient")


class LayerTable:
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
            entry, norm = recording.models.slots[slot], joint_norm([recording.gradients.get(slot)])
            judged = (
                self._judge(norm, recording.marks[slot], scaled=False) if slot in recording.marks else ("frozen", "")
            )
            rows.append(_row(entry.name, "parameter", None, norm, *judged))
        for name in recording.inputs:
            norm = joint_norm([recording.input_gradients.get(name)])
            status, note = self._judge(norm, recording.marks[name])
            if status == "unused" and joint_norm(recording.gradients.values()):  # Such as a mask, or labels as floats.
                status, note = "", "no gradient"
            rows.append(_row(name, "input", norm, None, status, note))
        return rows

    def _layer(self, visit: Visit) -> Row:
        recording, slots = self._recording, self._owned.get(visit.name, [])
        norm, own = joint_norm(visit.gradients), joint_norm(recording.gradients.get(slot) for slot in slots)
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
            status, note = (status, f"{note or status}; frozen") if status else ("frozen", "")
        return _row(visit.numbered(visit.name), type(visit.layer).__name__, norm, own, status, note)

    def _judge(self, norm: float | None, mark: int, scaled: bool = True) -> tuple[str, str]:
        if not norm:
            if cuts := [cut for cut in self._cuts if cut.lost & mark and (norm is None or not cut.internal)]:
                return self._blame([cut for cut in cuts if not cut.internal] or cuts)
            return ("zero", "") if norm == 0 else ("unused", "") if self._finished else ("no gradient", "")
        if not math.isfinite(norm):
            first, self._met_nan = not self._met_nan, True
            return "first NaN" if first else "NaN", ""
        self._largest = max(self._largest, norm)
        return "vanishing" if scaled and norm < _VANISHING * self._largest else "", ""

    def _blame(self, cuts: list[Cut]) -> tuple[str, str]:
        self.blamed.update(cuts)
        return "cut", f"cut by {' and '.join(cut.brief for cut in cuts)}"


def _row(name: str, kind: str, norm: float | None, own: float | None, status: str, note: str) -> Row:
    values = (name, kind, norm, own, note or status)
    return dict(zip(COLUMNS, values, strict=True)) | {"status": status, "ok": status not in _FAULTS}


def joint_norm(gradients: Iterable[np.ndarray | None]) -> float | None:
    sizes = [np.abs(gradient).astype(np.float64) for gradient in gradients if gradient is not None]
    if not sizes:
        return None
    largest = float(np.max([size.max(initial=0) for size in sizes]))
    if not 0 < largest < math.inf:
        return largest
    # Unscaled squares would turn a tiny gradient into zero and a huge one into infinity.
    return largest * math.sqrt(sum(np.square(size / largest).sum() for size in sizes))
