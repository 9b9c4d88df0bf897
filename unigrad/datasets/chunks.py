"""The array's chunk files. Each is its rows' bytes, filled up with NaN.

Zarr would write them in a thread that outlives Ctrl-C, sync nothing, and read a missing one as NaN.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from unigrad.datasets import disk
from unigrad.errors import UnigradError


class LostRowsError(UnigradError, OSError):
    """The output folder lacks rows that it counts."""


class Chunks:
    def __init__(self, folder: Path, metadata: dict[str, Any]) -> None:
        self._folder = folder
        self._length, *self._row = metadata["chunk_grid"]["configuration"]["chunk_shape"]
        self._dtype = np.dtype(metadata["data_type"]).newbyteorder("<")
        self._row_bytes = math.prod(self._row) * self._dtype.itemsize

    def holding(self, start: int, stop: int) -> range:
        return range(start // self._length, math.ceil(stop / self._length) if stop > start else 0)

    def read(self, start: int, stop: int) -> np.ndarray:
        """NaN for the rows of a file that is missing or cut short."""
        rows = np.full((stop - start, *self._row), np.nan, self._dtype)
        for index in filter(self._is_whole, self.holding(start, stop)):
            first = max(start, index * self._length)
            part = rows[first - start : (index + 1) * self._length - start]
            with self._path(index).open("rb") as file:
                file.seek(first % self._length * self._row_bytes)
                file.readinto(part.data)
        return rows

    def write(self, start: int, rows: np.ndarray) -> None:
        """They are on the disk when this returns."""
        folders: set[Path] = set()
        for index in self.holding(start, start + len(rows)):
            first, path = index * self._length, self._path(index)
            part = rows[max(first - start, 0) : first + self._length - start]
            if len(part) < self._length:
                chunk, kept = self.read(first, first + self._length), max(start - first, 0)
                chunk[kept : kept + len(part)] = part
                chunk[kept + len(part) :] = np.nan
                part = chunk
            disk.make_folder(path.parent)
            disk.replace(path, np.ascontiguousarray(part, self._dtype).data)
            folders.update(folder for folder in path.parents if folder.is_relative_to(self._folder))
        disk.sync_folders(folders)

    def suspects(self, rows: int) -> set[int]:
        """The chunks whose last row is NaN: true rows, or a file that is lost, cut short or an earlier state."""
        ends = {index: min(rows, (index + 1) * self._length) for index in self.holding(0, rows)}
        return {index for index, end in ends.items() if np.isnan(self.read(end - 1, end)).all()}

    def loss(self, start: int, stored: np.ndarray, computed: np.ndarray, suspects: set[int]) -> LostRowsError | None:
        """The error if a suspect chunk reads as NaN where the job gives a number."""
        if stored.shape == computed.shape:
            axes = tuple(range(1, stored.ndim))
            for row in start + np.flatnonzero(np.isnan(stored).all(axes) & ~np.isnan(computed).all(axes)):
                if row // self._length in suspects:
                    return _lost(self._path(row // self._length))
        return None

    def open(self, verified: set[int]) -> Any:
        """A verified chunk may be missing: unigrad 0.2 and earlier left out those of NaN alone."""
        store = _CheckedStore(self._folder, read_only=True)
        store.excused = {self._key(index) for index in verified if not self._is_whole(index)}
        return zarr.open_array(store, mode="r", zarr_format=3)

    def _key(self, index: int) -> str:
        return f"c/{index}" + "/0" * len(self._row)

    def _path(self, index: int) -> Path:
        return self._folder / self._key(index)

    def _is_whole(self, index: int) -> bool:
        path = self._path(index)
        return path.is_file() and path.stat().st_size == self._length * self._row_bytes


class _CheckedStore(zarr.storage.LocalStore):
    """For a chunk that goes missing after the run."""

    excused: frozenset[str] | set[str] = frozenset()

    async def get(self, key: str, *args: Any, **kwargs: Any) -> Any:
        found = await super().get(key, *args, **kwargs)
        if found is None and key.startswith("c/") and key not in self.excused:
            raise _lost(self.root / key)
        return found


def _lost(path: Path) -> LostRowsError:
    return LostRowsError(
        f"A folder must hold every row that it counts, but the chunk {path} is missing or incomplete. "
        "Restore that file from a copy, or delete the folder and run the call again. Nothing was changed."
    )
