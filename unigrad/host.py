"""Huge results on a CPU, where getting the memory costs more than filling it."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from unigrad.memory import host_capacity

HUGE = 1 << 23  # Bytes from which `buffer` pays.
_ALIGNMENT = 64  # XLA and TensorFlow copy or refuse a buffer that is aligned to less.
_SPARE_SHARE = 16  # Freed buffers are kept up to this fraction of the machine's memory.

# Oldest first. Single operations on a deque are atomic, and `_Lease.__del__` may run anywhere, so it takes no lock.
spare: deque[np.ndarray] = deque()


class _Lease:
    """Owns a buffer for as long as any array shares it."""

    def __init__(self, raw: np.ndarray) -> None:
        self._raw, self.__array_interface__ = raw, raw.__array_interface__
        self._spare, self._limit = spare, host_capacity() // _SPARE_SHARE

    def __del__(self) -> None:
        try:
            self._spare.append(self._raw)
            while sum(raw.size for raw in self._spare.copy()) > self._limit:
                self._spare.popleft()
        except IndexError:  # Another thread took the last one.
            pass


def _reused(size: int) -> np.ndarray | None:
    for _ in range(len(spare)):
        try:
            raw = spare.popleft()
        except IndexError:
            break
        if raw.size == size:
            return raw
        spare.append(raw)
    return None


def is_huge(shape: tuple[int, ...], dtype: str) -> bool:
    """Whether a result is worth a `buffer`."""
    return dtype in ("float32", "float64") and math.prod(shape) * np.dtype(dtype).itemsize >= HUGE


def buffer(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Uninitialised memory: that of an earlier result which has been freed, or else NumPy's, which has huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = _reused(size + _ALIGNMENT)
    raw = np.asarray(_Lease(np.empty(size + _ALIGNMENT, np.uint8) if raw is None else raw))
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def outer_product(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`Backend.outer_product` into a `buffer`, for frameworks that cannot write to given memory."""
    out = buffer((len(rows), rows.shape[2], columns.shape[2]), rows.dtype.name)
    if rows.shape[1] == 1:
        _in_threads(lambda own: np.einsum("nr,nc->nrc", rows[own, 0], columns[own, 0], out=out[own]), len(out))
        return out
    with np.errstate(all="ignore"):
        return np.matmul(rows.swapaxes(1, 2), columns, out=out)


def scatter_rows(indices: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """`Backend.scatter_rows`, likewise."""
    out = buffer((len(rows), size, rows.shape[2]), rows.dtype.name)
    _in_threads(lambda own: out[own].view(np.uint8).fill(0), len(out))
    samples = np.arange(len(out))
    with np.errstate(all="ignore"):
        for step in range(indices.shape[1]):  # Within a step no two samples share a row, so none is lost.
            out[samples, indices[:, step]] += rows[:, step]
    return out


def _in_threads(work: Callable[[slice], object], count: int) -> None:
    threads = min(os.cpu_count() or 1, 8)
    step = math.ceil(count / threads)
    list(_pool(os.getpid(), threads).map(work, [slice(start, start + step) for start in range(0, count, step)]))


@functools.cache
def _pool(process: int, threads: int) -> ThreadPoolExecutor:
    """A forked process needs its own."""
    return ThreadPoolExecutor(threads)
