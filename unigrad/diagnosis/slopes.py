"""The slope of a function of one number, by ever smaller steps, with its own estimate of its error."""

import math
from collections.abc import Callable
from typing import NamedTuple

AGREES, KINK, WRONG, UNCLEAR, NOT_FINITE = "agrees", "kink", "wrong rule", "unclear", "not finite"

_LEVELS, _SHRINK = 10, 3


class Slope(NamedTuple):
    verdict: str
    claimed: float
    measured: float = math.nan
    error: float = math.nan  # This and the uncertainty are relative.
    uncertainty: float = math.nan
    may_be_kink: bool = True


def measure(change: Callable[[float], float], claimed: float, spread: float, epsilon: float, noise: float) -> Slope:
    """`change(h)` is `f(h) - f(0)`, rounded by about `noise`. `spread` is the size that `claimed` could well have had."""
    if not math.isfinite(claimed + noise):
        return Slope(NOT_FINITE, claimed)
    tolerance, step = max(3 * math.sqrt(epsilon), 1e-6), min(4 * epsilon ** (1 / 3), 0.2)
    central: list[float] = []
    gaps: list[float] = []  # Between the slopes on the two sides. Only at a kink does it not shrink with the step.
    trials: list[Slope] = []
    for _ in range(_LEVELS):
        up, down = change(step), change(-step)
        central.append((up - down) / (2 * step))
        gaps.append(abs(up + down) / step)
        if len(central) >= 3 and math.isfinite(sum(central[-3:])):
            coarse, fine = _extrapolated(*central[-3:-1]), _extrapolated(*central[-2:])
            doubt = max(abs(fine - coarse), abs(fine - central[-1])) + noise / step
            size = max(abs(claimed), abs(fine), spread)
            if size <= 4 * noise / step and not trials:  # Both are zero, as far as can be told.
                return Slope(AGREES if size == 0 or spread == 0 else UNCLEAR, claimed, fine, 0.0, 0.0)
            size = size or math.inf
            error, uncertainty = abs(fine - claimed) / size, doubt / size
            on_kink = gaps[-1] > max(0.8 * gaps[-2], 10 * tolerance * size, 20 * noise / step)
            if error > 4 * uncertainty + tolerance:
                verdict = WRONG
            elif uncertainty <= 2 * tolerance and error <= 2 * tolerance:
                verdict = KINK if on_kink else AGREES
            else:
                verdict = UNCLEAR
            trials.append(Slope(verdict, claimed, fine, error, uncertainty, 10 * gaps[-1] > error * size))
            if verdict in (AGREES, KINK) and error <= tolerance:
                return trials[-1]
        step /= _SHRINK
    return min(trials, key=lambda trial: trial.uncertainty, default=Slope(NOT_FINITE, claimed))


def _extrapolated(coarse: float, fine: float) -> float:
    """Richardson's: a central difference's error falls with the square of the step."""
    return fine + (fine - coarse) / (_SHRINK**2 - 1)
