"""Whether two arrays agree, element by element, and how one's axes line up with the other's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from unigrad.porting import form

_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 5e-5, "complex64": 5e-5}
GRADIENT_SLACK = 4  # A gradient has been through twice the operations, and sums over the batch.


def tolerance_of(dtypes: Iterable[str]) -> float:
    return max((_TOLERANCES.get(dtype, 1e-9) for dtype in dtypes), default=1e-9)


def typical(*arrays: np.ndarray) -> float:
    """The root mean square of the elements that are neither zero nor NaN."""
    sizes = np.concatenate([np.abs(array[np.isfinite(array) & (array != 0)]).astype(float) for array in arrays])
    return float(np.sqrt(np.mean(sizes**2))) if sizes.size else 0.0


def errors(a: np.ndarray, b: np.ndarray, floor: float = 0.0) -> np.ndarray:
    """Each difference, relative to that element plus a typical one: sums round as their largest terms do."""
    kind = np.result_type(a, b, np.float32)
    a, b = a.astype(kind, copy=False), b.astype(kind, copy=False)
    with np.errstate(all="ignore"):
        scale = np.maximum(np.abs(a), np.abs(b)) + max(min(typical(a), typical(b)), floor)
        return np.where(a == b, 0, np.abs(a - b) / scale)


def error(a: np.ndarray, b: np.ndarray, floor: float = 0.0) -> float:
    """The largest; NaN if any element is NaN."""
    return float(errors(a, b, floor).max(initial=0)) if a.shape == b.shape else math.inf


def beyond(error: float | None, tolerance: float) -> bool:
    """NaN is beyond any tolerance. `None` stands for nothing to compare."""
    return error is not None and not error <= tolerance


class Alignment(NamedTuple):
    view: form.View  # From the second array to the first.
    error: float


def align(a: np.ndarray, b: np.ndarray, *, channels: bool, time: bool = False) -> Alignment | None:
    """The best of the layouts that may differ between two right models. Axes of size one never count."""
    found = [Alignment(view, error(a, view(b))) for view in _views(a.shape, b, channels, time)]
    return min(found, key=lambda one: math.inf if math.isnan(one.error) else one.error, default=None)


def _views(shape: tuple[int, ...], b: np.ndarray, channels: bool, time: bool) -> Iterator[form.View]:
    moves: list[form.View] = [form.same]
    if channels:
        for first in range(max(min(2, b.ndim - 1), 0)):
            moves += [_moved(first, -1), _moved(-1, first)]
    if time and b.ndim > 2:
        moves.append(_moved(0, 1))
    wanted = tuple(size for size in shape if size != 1)
    for move in moves:
        if np.squeeze(move(b)).shape == wanted:
            yield form.then(move, lambda array: array.reshape(shape))


def _moved(source: int, destination: int) -> form.View:
    return lambda array: np.moveaxis(array, source, destination)
