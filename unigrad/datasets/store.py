"""The output folder: one Zarr array, whose attributes say which job made it and how far that got.

Chunks reach the disk first. `zarr.json`, which holds both the shape and the progress, is then replaced in one step,
so a run or a machine that dies at any point leaves an array of finished rows.
"""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import zarr

from unigrad.datasets import disk
from unigrad.datasets.chunks import Chunks
from unigrad.datasets.job import Rows, joined
from unigrad.datasets.undo import later_in_this_process
from unigrad.errors import ArgumentError, ArgumentTypeError, UnigradError

FORMAT = 1
LOCK = "unigrad.lock"
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 22, 1 << 14
_MOST_PENDING_BYTES = 1 << 24
_WORK_PER_SAVE = 50  # Rows wait until they have taken this many times as long as the last save,
_LONGEST_WAIT = 5.0  # or this many seconds.


class StorageError(UnigradError, OSError):
    """The output folder cannot be written."""


class Progress(NamedTuple):
    rows: int = 0
    batches: int = 0
    first_checksum: str = ""
    checksum: str = ""
    complete: bool = False


class Store:
    """`saved` is the progress in the folder, and `record` all that the folder's attributes say."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self._metadata = _recognise(path)
        self.saved = Progress(self._metadata["shape"][0], **self.record["progress"]) if self.record else Progress()
        self.verified: set[int] = set()  # The suspect chunks whose NaNs are true rows.
        self._pending: list[tuple[np.ndarray, Progress]] = []
        self._pending_bytes, self._due = 0, 0.0

    def open(self) -> Any:
        return self.chunks().open(self.verified)

    def chunks(self) -> Chunks:
        return Chunks(self.path, self._metadata)

    def append(self, rows: Rows) -> None:
        values, before = rows.values, self._pending[-1][1] if self._pending else self.saved
        if not self._metadata:
            self._metadata, self.record["columns"] = _layout(values), rows.columns
        if list(values.shape[1:]) != self._metadata["shape"][1:]:
            raise ArgumentError(
                f"All rows must have one shape, {tuple(self._metadata['shape'][1:])}, but this batch's have "
                f"{values.shape[1:]}. Pad the batches to one shape."
            )
        first = before.first_checksum or rows.checksum
        self._pending.append((values, Progress(before.rows + len(values), before.batches + 1, first, rows.checksum)))
        self._pending_bytes += values.nbytes
        if self._pending_bytes >= _MOST_PENDING_BYTES or time.monotonic() >= self._due:
            self.save()

    def save(self, complete: bool = False) -> None:
        """Saving the same rows again, after an interruption, does no harm."""
        if not self._pending and (not complete or self.saved.complete):
            return
        started = time.monotonic()
        progress = (self._pending[-1][1] if self._pending else self.saved)._replace(complete=complete)
        with _writing(self.path):
            if not self.saved.batches:
                self._write(Progress(), [])  # So that no chunk ever lies in a folder that does not name its job.
            self._write(progress, [values for values, _ in self._pending])
        self.saved, self._pending, self._pending_bytes = progress, [], 0
        now = time.monotonic()
        self._due = now + min(_WORK_PER_SAVE * (now - started), _LONGEST_WAIT)

    def _write(self, progress: Progress, last_rows: list[np.ndarray]) -> None:
        if count := sum(map(len, last_rows)):
            self.chunks().write(progress.rows - count, joined(last_rows, axis=0))
        rest = {name: value for name, value in progress._asdict().items() if name != "rows"}
        metadata = self._metadata | {
            "shape": [progress.rows, *self._metadata["shape"][1:]],
            "attributes": self._metadata["attributes"]
            | {"unigrad": self.record | {"format": FORMAT, "progress": rest}},
        }
        disk.replace(self.path / "zarr.json", json.dumps(metadata, indent=2).encode())
        disk.sync_folders([self.path])


def claim(out: Any) -> Store:
    """The folder, made if need be and held against other runs until the block ends."""
    if not isinstance(out, str | os.PathLike) or not os.fspath(out) or "://" in os.fspath(out):
        raise ArgumentTypeError(f"out must be the path of a folder on this machine, got {out!r}.")
    path = Path(out).expanduser().absolute()
    with _writing(path):
        # Nothing more is written to a complete folder, so it may be read-only.
        if not _recognise(path)[0].get("progress", {}).get("complete"):
            disk.sync_folders(disk.make_folder(path))
            _lock(path)
    return Store(path)


def _lock(path: Path) -> None:
    lock = filelock.FileLock(path / LOCK, timeout=0)
    later_in_this_process(lock.release, force=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ArgumentError(
            f"One run at a time may write to a folder, but another is writing to {path}. "
            "Wait for it, or choose another out."
        ) from None


def _recognise(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our attributes and Zarr's metadata, both empty for a folder without rows. Refuses anyone else's folder."""
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    if "zarr.json" in names:
        try:
            metadata = json.loads((path / "zarr.json").read_bytes())
            record = metadata["attributes"]["unigrad"]
            version = record["format"]
        except (ValueError, KeyError, TypeError):
            pass
        else:
            if version != FORMAT:
                raise ArgumentError(
                    f"This unigrad reads format {FORMAT}, but {path} has format {version!r}. "
                    "Upgrade unigrad, or choose another out."
                )
            return record, metadata
    # A run that died before its first save leaves the lock, and perhaps half a zarr.json.
    foreign = [name for name in names - {LOCK} if not (LOCK in names and Path(name).match("zarr.*.partial"))]
    if foreign or (path.exists() and not path.is_dir()):
        found = f"holds {min(foreign)!r}" if foreign else "is a file"
        raise ArgumentError(
            f"out must be a new or empty folder, or one that map_dataset wrote, but {path} {found}. "
            "Nothing was changed; choose another out."
        )
    return {}, {}


def _layout(values: np.ndarray) -> dict[str, Any]:
    """Uncompressed, as gradients hardly compress."""
    row = values.shape[1:]
    rows = min(_CHUNK_ROWS, max(1, _CHUNK_BYTES // max(1, math.prod(row) * values.itemsize)))
    files: dict[str, Any] = {}
    zarr.create_array(
        files, shape=(0, *row), chunks=(rows, *row), dtype=values.dtype, fill_value=math.nan, zarr_format=3,
        filters=None, serializer=zarr.codecs.BytesCodec(endian="little"), compressors=None,
    )  # fmt: skip
    return json.loads(files["zarr.json"].to_bytes())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            error.errno,
            f"Cannot write to {path}: {error.strerror or error}. "
            "Make room or fix the cause, and run the same call again.",
        ) from error
