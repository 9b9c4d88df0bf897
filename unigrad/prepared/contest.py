"""For backends with two compilers: the second one's function is used only if it agrees with the first, and wins."""

import math
import time
from collections.abc import Callable

import numpy as np

from unigrad.contract.backend import Array, Arrays

# Runs a compiled function that has no effects and draws no random numbers, and waits for the device.
Entrant = Callable[[], Arrays]

_TRIALS = 5
_MARGIN = 0.97
_TOLERANCE, _ROUNDING = 1e-3, 1e-5


def wins(rival: Entrant, incumbent: Entrant, to_numpy: Callable[[Array], np.ndarray]) -> bool:
    agree = all(_agree(to_numpy(a), to_numpy(b)) for a, b in zip(rival(), incumbent(), strict=True))
    return agree and is_faster(rival, incumbent)


def is_faster(rival: Entrant, incumbent: Entrant) -> bool:
    """They take turns, so that a busy moment hurts both."""
    best = [math.inf, math.inf]
    for _ in range(_TRIALS):
        for place, entrant in enumerate((rival, incumbent)):
            start = time.perf_counter()
            entrant()
            best[place] = min(best[place], time.perf_counter() - start)
        if best[0] > 3 * best[1]:
            break
    return best[0] < _MARGIN * best[1]


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Compilers get some graphs wrong. An array of rounding errors agrees with any other."""
    if expected.dtype.kind not in "fc":
        return np.array_equal(found, expected)
    wide = np.promote_types(expected.dtype, np.float32)
    with np.errstate(all="ignore"):
        error, size = np.linalg.norm(np.subtract(found, expected, dtype=wide)), np.linalg.norm(expected.astype(wide))
    return bool(error <= _TOLERANCE * size + _ROUNDING < math.inf)
