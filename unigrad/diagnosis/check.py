"""`check_grad`: autograd against finite differences, along a fixed number of random directions."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unigrad import nests
from unigrad.calls.public import entry_point
from unigrad.diagnosis.objective import Objective, Values
from unigrad.diagnosis.slopes import AGREES, KINK, NOT_FINITE, UNCLEAR, WRONG, Slope, integrate, measure
from unigrad.diagnosis.subject import Subject, lenient_mode
from unigrad.errors import ArgumentError
from unigrad.reports.report import Plot, Report, Row

_GROUPS = 4  # The parameters are checked in so many parts, so that a small faulty part is not drowned.
_NUDGE = 0.03
_PLAINLY_WRONG = 0.1
_NAN_AT_KINK = "NaN at a kink"
_FINDINGS = {
    WRONG: "A wrong rule or a cut path lies between the loss and: {}. ug.explain shows cuts.",
    NOT_FINITE: "The loss or its gradient is NaN or infinite for: {}. ug.explain shows where that begins.",
    _NAN_AT_KINK: "The gradient is not finite at this point, a kink such as a norm at 0, and right next to it: {}.",
    KINK: "This point is on a kink, where the slope differs on the two sides and the framework picks a value: {}.",
    UNCLEAR: "Rounding hides the slope for: {}. Check those in float64.",
}


class GradientCheck(Report):
    kind = "check_grad"
    columns = ("arrays", "direction", "autograd", "finite_difference", "error", "uncertainty", "verdict")
    plot = Plot("Relative error by direction", ("error", "uncertainty"))


@entry_point
def check_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    training: bool | None = False,
    seed: int = 0,
    backend: str | None = None,
) -> GradientCheck:
    """Autograd against finite differences, for the inputs and the parameters, in inference mode unless told otherwise.

    Without a loss, the outputs get random weights. A kink is named, and leaves the report `ok`; a wrong rule does not.
    """
    return check(Subject(model, inputs, targets, loss, lenient_mode(training), backend), params, seed)


def check(subject: Subject, params: Any = None, seed: int = 0) -> GradientCheck:
    with np.errstate(all="ignore"):
        return subject.within(lambda call: _check(Objective(call, params, seed), np.random.default_rng(seed)))


class _Site:
    """A point, with the objective and autograd's gradient there."""

    def __init__(self, objective: Objective, values: Values, random: np.random.Generator) -> None:
        self._objective, self._values, self._random = objective, values, random
        self.gradient = objective.gradient(values)
        self.value, self.noise = objective.value(values)

    def nudged(self) -> _Site:
        """Near, and off any kink that this point is on."""
        moved = [x + _NUDGE * _size(x) * self._noise(x, None) for x in self._values]
        return _Site(self._objective, moved, self._random)

    def _noise(self, like: np.ndarray, along: np.ndarray | None) -> np.ndarray:
        signs = self._random.choice([1, -1, 1j, -1j] if like.dtype.kind == "c" else [1, -1], like.shape)
        if along is not None:
            signs = np.where(np.isfinite(along) & (along != 0), along / np.abs(along), signs)
        return signs * self._random.uniform(0.5, 1.5, like.shape)

    def slope(self, members: list[int], uphill: bool) -> Slope:
        """Uphill, each element moves as its gradient says: the slope is then large, and a small error shows.

        A fully random direction finds what the gradient lacks.
        """
        values, gradient = self._values, self.gradient
        direction = {i: _size(values[i]) * self._noise(values[i], gradient[i] if uphill else None) for i in members}
        held = np.sqrt(sum(np.sum(np.abs(gradient[i] * values[i]) ** 2) for i in members))
        objective = self._objective
        epsilon, noise = objective.epsilon, self.noise + objective.epsilon * float(held)

        def at(step: float) -> Values:
            return nests.replaced(values, members, (values[i] + step * direction[i] for i in members))

        def terms(gradient: Values) -> np.ndarray:
            return np.concatenate([np.ravel((gradient[i].conj() * way).real) for i, way in direction.items()])

        def change(step: float) -> float:
            return objective.value(at(step))[0] - self.value

        def slope_at(step: float) -> float:
            return float(terms(objective.gradient(at(step))).sum())

        claimed, spread = float(terms(gradient).sum()), float(np.linalg.norm(terms(gradient)))
        slope = measure(change, claimed, spread, epsilon, noise)
        # Many kinks near the point can pass for a small error, so that needs a second opinion.
        doubtful = slope.verdict == WRONG and slope.error < _PLAINLY_WRONG
        if not spread or not (doubtful or (slope.verdict == UNCLEAR and uphill)):
            return slope
        long = integrate(change, slope_at, max(abs(claimed), spread), epsilon, noise, aside=doubtful)
        if doubtful and long.error > max(2 * long.uncertainty, min(slope.error / 2, 0.003)):
            return slope
        if doubtful:
            return slope._replace(verdict=KINK) if slope.may_be_kink else long
        return long if long.uncertainty < slope.uncertainty else slope


def _size(array: np.ndarray) -> float:
    finite = np.abs(array[np.isfinite(array)])
    return float(np.sqrt(np.mean(finite**2))) if finite.any() else 0.1


def _check(objective: Objective, random: np.random.Generator) -> GradientCheck:
    site = _Site(objective, objective.start, random)
    if abs(objective.value(objective.start)[0] - site.value) > 100 * site.noise:
        raise ArgumentError(
            "Finite differences need a function that repeats, but two passes gave different losses. "
            "Turn dropout off with training=False, or fix the model's random seed inside it."
        )
    sized = [i for i, array in enumerate(objective.start) if array.size]
    if not sized:
        raise ArgumentError("There must be something to check, but every floating array is empty. Pass more data.")
    inputs, weights = [i for i in sized if i < objective.inputs], [i for i in sized if i >= objective.inputs]
    trials = [(inputs, True), (inputs, False), (inputs, False)]
    trials += [(part.tolist(), True) for part in np.array_split(np.array(weights, int), _GROUPS)]
    trials += [(weights, False), (weights, False)]
    nudged, rows = functools.cache(site.nudged), []
    for members, uphill in trials:
        if members:
            slope = site.slope(members, uphill)
            verdict = slope.verdict
            if verdict in (WRONG, NOT_FINITE) and slope.may_be_kink and np.isfinite(site.value):
                nearby = nudged().slope(members, uphill).verdict
                verdict = verdict if nearby in (WRONG, NOT_FINITE) else KINK if verdict == WRONG else _NAN_AT_KINK
            rows.append(_row([objective.names[i] for i in members], uphill, slope, verdict))

    findings = []
    for verdict, says in _FINDINGS.items():
        if names := dict.fromkeys(row["arrays"] for row in rows if row["verdict"] == verdict):
            findings.append(says.format("; ".join(names)))
    ok = all(row["ok"] for row in rows) and any(row["verdict"] != UNCLEAR for row in rows)
    title = f"Autograd {'agrees' if ok else 'is not shown to agree'} with finite differences"
    if any(row["verdict"] == WRONG for row in rows):
        title = "Autograd differs from finite differences"
    return GradientCheck(ok, title, findings, rows)


def _row(names: list[str], uphill: bool, slope: Slope, verdict: str) -> Row:
    label = ", ".join(names) if len(names) < 3 else f"{names[0]} to {names[-1]}"
    values = (label, "uphill" if uphill else "random", slope.claimed, slope.measured, slope.error, slope.uncertainty)
    row = dict(zip(GradientCheck.columns, (*values, verdict), strict=True))
    return row | {"names": names, "ok": verdict in (AGREES, KINK, UNCLEAR)}
