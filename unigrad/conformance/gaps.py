"""What the frameworks themselves lack, and what they return at kinks.

The list is strict. A listed check must raise `UnsupportedError`: a wrong value still fails, and so does
a right one, because then the entry is stale. A fault of unigrad's never belongs here.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import nan


@dataclass(frozen=True)
class Gap:
    backend: str
    checks: str  # a regular expression, searched for in the check's id
    reason: str


GAPS: list[Gap] = []

# The gradient where there is none: unigrad returns the framework's own choice, unless that is among `REPAIRED_KINKS`.
KINKS: dict[str, dict[str, list[float]]] = {
    "abs": {"torch": [0], "tensorflow": [0], "mxnet": [0], "jax": [1]},
    "maximum": {"torch": [0.5], "tensorflow": [1], "mxnet": [1], "jax": [0.5]},
    "clip": {"torch": [1], "tensorflow": [1], "mxnet": [1], "jax": [0.5]},
    "tied_maxima": {"torch": [0.5, 0.5], "tensorflow": [0.5, 0.5], "mxnet": [0.5, 0.5], "jax": [0.5, 0.5]},
    "norm": {"torch": [0, 0], "tensorflow": [0, 0], "mxnet": [nan, nan], "jax": [nan, nan]},
}
# Where the newest release of a framework has changed its choice.
NEWER_KINKS: dict[tuple[str, str], list[float]] = {("clip", "torch"): [0]}
# What a framework gives natively where that is no slope of the function from any side.
REPAIRED_KINKS: dict[tuple[str, str], list[float]] = {("tied_maxima", "mxnet"): [1, 1]}


def find_gap(backend: str, check_id: str) -> Gap | None:
    return next((gap for gap in GAPS if gap.backend == backend and re.search(gap.checks, check_id)), None)
