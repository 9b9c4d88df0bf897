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
_TOLERANCE = 1e-3
_FLOOR = 1e-2  # An element that is small by cancellation counts as this share of its array's largest.


def wins(rival: Entrant, incumbent: Entrant, nudged: Entrant, to_numpy: Callable[[Array], np.ndarray]) -> bool:
    """`nudged` is the incumbent, with its weights and floating inputs moved by a rounding error."""
    found, expected = rival(), incumbent()
    pairs = enumerate(zip(found, expected, strict=True))
    if disputed := [i for i, (a, b) in pairs if not _agree(to_numpy(a), to_numpy(b))]:
        moved = nudged()
        if not all(_is_noise(*(to_numpy(own[i]) for own in (found, expected, moved))) for i in disputed):
            return False
    del found, expected
    return is_faster(rival, incumbent)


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
    """Compilers get some graphs wrong, so every element must be close, for the scale of its own array."""
    if expected.dtype.kind not in "fc":
        return np.array_equal(found, expected)
    wide = np.promote_types(expected.dtype, np.float32)
    with np.errstate(all="ignore"):
        error, size = np.abs(np.subtract(found, expected, dtype=wide)), np.abs(expected).astype(np.finfo(wide).dtype)
        return bool(np.all(error <= _TOLERANCE * (size + _FLOOR * size.max(initial=0))) and np.isfinite(error).all())


def _is_noise(found: np.ndarray, expected: np.ndarray, moved: np.ndarray) -> bool:
    """Some gradients are zero but for rounding, as that of attention's key bias. No two programs agree on those."""
    if expected.dtype.kind not in "fc":
        return False
    wide = np.promote_types(expected.dtype, np.float32)
    size, change = np.abs(expected.astype(wide)), np.abs(np.subtract(moved, expected, dtype=wide))
    return bool(4 * change.sum() > size.sum() and np.abs(found.astype(wide)).max() <= 16 * size.max())
