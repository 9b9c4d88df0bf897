"""Going on with a folder only if its rows are those that this run would have computed."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unigrad.datasets.batches import Batch
from unigrad.datasets.job import Rows
from unigrad.datasets.store import Store
from unigrad.errors import ArgumentError

Compute = Callable[[Batch], Rows]

_SAME_DATA = "A loader must give the same batches in the same order each time, so turn off shuffling and augmentation"


def check_job(store: Store, job: dict[str, Any]) -> None:
    stored = store.record["job"]
    for key in job:
        if stored.get(key) != job[key]:
            values = f"{key}={stored.get(key)!r:.200}, and this call has {job[key]!r:.200}"
            raise _refusal(store, "other weights" if key == "weights" else values, "Pass the same")


def skip_finished(store: Store, batches: Iterator[Batch], compute: Compute, signature: str, tolerance: float) -> None:
    """Read past the finished batches, and compute the first and the last of them again.

    That shows what no checksum can: another loss function, mode or architecture.
    """
    saved, array = store.saved, store.open()
    checksums = {1: saved.first_checksum, saved.batches: saved.checksum}
    for count in range(1, saved.batches + 1):
        batch = next(batches, None)
        if batch is None:
            raise _refusal(store, f"{saved.batches} batches, and these end after {count - 1}", _SAME_DATA)
        if count not in checksums:
            continue
        if batch.checksum != checksums[count]:
            raise _refusal(store, "other data", _SAME_DATA)
        values = compute(batch).values
        stored = array[: len(values)] if count == 1 else array[saved.rows - len(values) :]
        if agree(values, stored, tolerance):
            continue
        if signature != store.record["signature"] or not is_random(values, compute(batch).values, tolerance):
            raise _refusal(store, "another loss, mode or model, as a finished batch now differs", "Pass the same")
    if saved.complete and next(batches, None) is not None:
        raise _refusal(store, f"all of {saved.batches} batches, and these are more", "Pass the same data")


def agree(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    if a.shape != b.shape or not np.array_equal(finite := np.isfinite(a), np.isfinite(b)):
        return False
    a, b = (x[finite].astype(np.promote_types(x.dtype, "float32")) for x in (a, b))
    scale = max(np.abs(a).max(initial=0), np.abs(b).max(initial=0)) or 1  # Squares must not overflow.
    return bool(np.linalg.norm(a / scale - b / scale) <= tolerance * np.linalg.norm(b / scale))


def is_random(values: np.ndarray, again: np.ndarray, tolerance: float) -> bool:
    """With a margin, so that noise about as large as the tolerance is not taken for another model."""
    return not agree(values, again, tolerance / 10)


def _refusal(store: Store, difference: str, fix: str) -> ArgumentError:
    return ArgumentError(
        f"Resuming needs the same job, but {store.path} was computed with {difference}. "
        f"{fix}, or choose another out. Nothing was changed."
    )
