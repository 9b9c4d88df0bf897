"""How much memory there is, and how to get a lot of it quickly."""

import functools
import math
import os
from pathlib import Path

import numpy as np

from unigrad.errors import TooLargeError

HUGE = 1 << 22  # Bytes from which `host_buffer` pays.
_ALIGNMENT = 64  # XLA and TensorFlow copy or refuse a buffer that is aligned to less.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def host_capacity() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else [1 << 40]
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def host_buffer(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Uninitialised memory for a large result.

    Page faults are most of the cost of filling one, and NumPy, unlike the frameworks, asks for huge pages.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def outer_product(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`Backend.outer_product` into a `host_buffer`, for frameworks that cannot write to given memory."""
    out = host_buffer((len(rows), rows.shape[2], columns.shape[2]), rows.dtype.name)
    multiply = np.multiply if rows.shape[1] == 1 else np.matmul
    with np.errstate(all="ignore"):
        return multiply(rows.swapaxes(1, 2), columns, out=out)


def scatter_rows(indices: np.ndarray, rows: np.ndarray, size: int) -> np.ndarray:
    """`Backend.scatter_rows`, likewise."""
    out = host_buffer((len(rows), size, rows.shape[2]), rows.dtype.name)
    out.fill(0)
    samples = np.arange(len(out))
    with np.errstate(all="ignore"):
        for step in range(indices.shape[1]):  # Within a step no two samples share a row, so none is lost.
            out[samples, indices[:, step]] += rows[:, step]
    return out


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def require(size: int, capacity: int, ways_out: str) -> None:
    if size > capacity:
        raise TooLargeError(
            f"The result must fit in memory, but it takes {size / 1e9:,.1f} GB "
            f"and the device has {capacity / 1e9:,.1f} GB. {ways_out}"
        )
