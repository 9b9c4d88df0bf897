"""The slope of a function of one number, by ever smaller steps, with its own estimate of its error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

AGREES, KINK, WRONG, UNCLEAR, NOT_FINITE = "agrees", "kink", "wrong rule", "unclear", "not finite"

_LEVELS, _SHRINK, _INTERVALS = 8, 3, 16


class Slope(NamedTuple):
    verdict: str
    claimed: float
    measured: float = math.nan
    error: float = math.nan  # This and the uncertainty are relative.
    uncertainty: float = math.nan
    may_be_kink: bool = True


def measure(change: Callable[[float], float], claimed: float, spread: float, epsilon: float, noise: float) -> Slope:
    """`change(h)` is `f(h) - f(0)`, rounded by about `noise`. `spread` is a size that `claimed` could well have had."""
    if not math.isfinite(claimed + noise):
        return Slope(NOT_FINITE, claimed)
    tolerance, step = _tolerance(epsilon), min(4 * epsilon ** (1 / 3), 0.2)
    central: list[float] = []
    gaps: list[float] = []  # Between the slopes on the two sides.
    trials: list[Slope] = []
    for _ in range(_LEVELS):
        up, down = change(step), change(-step)
        central.append((up - down) / (2 * step))
        gaps.append((up + down) / step)
        if len(central) >= 3 and math.isfinite(sum(central[-3:])):
            coarse, fine = _extrapolated(*central[-3:-1]), _extrapolated(*central[-2:])
            doubt = max(abs(fine - coarse), abs(fine - central[-1])) + noise / step
            size = max(abs(claimed), abs(fine), spread)
            if not trials and not spread and size <= 4 * noise / step:  # Both are zero, as far as can be told.
                return Slope(AGREES, claimed, fine, 0.0, 0.0)
            # A smooth function's gap shrinks with the step. What is left at a step of zero is a kink.
            jump = max(abs(_SHRINK * gaps[-1] - gaps[-2]) / (_SHRINK - 1) - 10 * noise / step, 0)
            slope = _judged(claimed, fine, doubt, size or math.inf, tolerance)
            if slope.verdict == AGREES and jump > max(10 * tolerance * size, abs(gaps[-1]) / 2):
                slope = slope._replace(verdict=KINK)
            trials.append(slope._replace(may_be_kink=10 * jump > abs(fine - claimed)))
            if slope.verdict in (AGREES, KINK) and slope.error <= tolerance:
                return slope
        step /= _SHRINK
    return min(trials, key=lambda trial: trial.uncertainty, default=Slope(NOT_FINITE, claimed))


def integrate(
    change: Callable[[float], float],
    slope_at: Callable[[float], float],
    size: float,
    epsilon: float,
    noise: float,
    aside: bool,
) -> Slope:
    """Autograd's mean slope over a long step, against the change over it.

    Where short steps drown in rounding and longer ones cross kinks, this still holds: an integral minds no kink.
    With `aside`, the step begins next to the point, and so leaves out a kink that the point is on.
    """
    tolerance = _tolerance(epsilon)
    step = min(4 * noise / (tolerance * size), 0.3)
    start = step / 10 if aside else -step
    slopes = np.array([slope_at(at) for at in np.linspace(start, start + 2 * step, _INTERVALS + 1)])
    mean = float(np.mean(slopes[:-1] + slopes[1:])) / 2
    measured = (change(start + 2 * step) - change(start)) / (2 * step)
    doubt = 0.3 * float(np.linalg.norm(np.diff(slopes, 2))) / _INTERVALS + noise / step
    return _judged(mean, measured, doubt, max(abs(mean), abs(measured), size), tolerance)


def _tolerance(epsilon: float) -> float:
    return max(3 * math.sqrt(epsilon), 1e-6)


def _judged(claimed: float, measured: float, doubt: float, size: float, tolerance: float) -> Slope:
    error, uncertainty = abs(measured - claimed) / size, doubt / size
    agrees = error <= 2 * tolerance and uncertainty <= 2 * tolerance
    verdict = WRONG if error > 4 * uncertainty + tolerance else AGREES if agrees else UNCLEAR
    return Slope(verdict, claimed, measured, error, uncertainty, may_be_kink=False)


def _extrapolated(coarse: float, fine: float) -> float:
    """Richardson's: a central difference's error falls with the square of the step."""
    return fine + (fine - coarse) / (_SHRINK**2 - 1)
