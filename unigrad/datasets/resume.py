"""Going on with a folder only if its rows are those that this run would have computed."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unigrad.datasets.batches import Batch
from unigrad.datasets.job import Rows
from unigrad.datasets.store import Store
from unigrad.errors import ArgumentError

Compute = Callable[[Batch], Rows]

_DRAWS = 64
_SAME_DATA = "A loader must give the same batches in the same order each time, so turn off shuffling and augmentation"


def check_job(store: Store, job: dict[str, Any]) -> None:
    stored = store.record["job"]
    for key in job:
        if stored.get(key) != job[key]:
            values = f"{key}={stored.get(key)!r:.200}, and this call has {job[key]!r:.200}"
            raise _refusal(store, "other weights" if key == "weights" else values, "Pass the same")


def skip_finished(
    store: Store, batches: Iterator[Batch], compute: Compute, identity: dict[str, Any], tolerance: float
) -> None:
    """Read past the finished batches, and compute again those in doubt. `identity` is this job's part of a record.

    The first and the last are always in doubt, as a model may read what no checksum covers.
    """
    saved, chunks, start = store.saved, store.chunks(), 0
    suspects, changed = chunks.suspects(saved.rows), _changed(store.record, identity)
    checksums = {1: saved.first_checksum, saved.batches: saved.checksum}
    problem: Exception | None = None
    for count in range(1, saved.batches + 1):
        batch = next(batches, None)
        if batch is None:
            raise _refusal(store, f"{saved.batches} batches, and these end after {count - 1}", _SAME_DATA)
        stop = start + (batch.size() or len(compute(batch).values))
        if batch.checksum != checksums.get(count, batch.checksum) or stop > saved.rows:
            raise _refusal(store, "other data", _SAME_DATA)
        # A problem waits for the last checksum, since other data would explain it.
        if not problem and (count in checksums or changed or not suspects.isdisjoint(chunks.holding(start, stop))):
            values, stored = compute(batch).values, chunks.read(start, stop)
            problem = chunks.loss(start, stored, values, suspects)
            if not problem and not agree(values, stored, tolerance):
                problem = _disagreement(store, identity, values, stored, functools.partial(compute, batch), tolerance)
        start = stop
    if problem:
        raise problem
    if saved.complete and next(batches, None) is not None:
        raise _refusal(store, f"all of {saved.batches} batches, and these are more", "Pass the same data")
    store.verified = suspects
    if changed:  # Every row has been computed again.
        store.record |= identity


def _changed(record: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    own = identity["fingerprints"]
    return [part for part, stored in record.get("fingerprints", {}).items() if not stored or stored != own.get(part)]


def _disagreement(
    store: Store, identity: dict[str, Any], values: np.ndarray, stored: np.ndarray, again: Callable[[], Rows],
    tolerance: float,
) -> Exception | None:  # fmt: skip
    """Why rows that differ from the stored ones are refused, unless the same job draws them at random."""
    other = "another loss, mode or model, as a finished batch now differs"
    if changed := _changed(store.record, identity):
        return _refusal(store, f"{other}, as do the code or the settings of the {changed[0]}", "Pass the same")
    if identity["signature"] != store.record["signature"] or not is_random(values, again().values, tolerance):
        return _refusal(store, other, "Pass the same")
    if "fingerprints" in store.record:
        return None
    if not _could_be_drawn(stored, values, again):
        return _refusal(store, other, "Pass the same")
    warnings.warn(
        f"{store.path} is from unigrad 0.2 or earlier, which did not record a random job's layers and settings. Its "
        "rows lie within this job's noise. If the model or the loss has changed, choose another out.",
        stacklevel=1,
    )
    return None


def _could_be_drawn(stored: np.ndarray, values: np.ndarray, again: Callable[[], Rows]) -> bool:
    """Whether the stored rows are about as near to one draw as further draws are."""
    if stored.shape != values.shape:
        return False

    def distance(rows: np.ndarray) -> float:
        difference = np.abs(rows - values).astype(np.float64)
        return float(np.linalg.norm(difference[np.isfinite(difference)]))

    return any(distance(stored) <= 2 * distance(again().values) for _ in range(_DRAWS))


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
