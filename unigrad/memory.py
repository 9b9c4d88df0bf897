"""How much memory there is, and the refusal of a result that cannot fit."""

import functools
import os
from pathlib import Path

import numpy as np

from unigrad.errors import TooLargeError

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def host_capacity() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")] if hasattr(os, "sysconf") else [1 << 40]
    for path in map(Path, _CGROUP_LIMITS):
        if path.exists() and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def item_size(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def require(size: int, capacity: int, ways_out: str) -> None:
    if size > capacity:
        raise TooLargeError(
            f"The result must fit in memory, but it takes {size / 1e9:,.1f} GB "
            f"and the device has {capacity / 1e9:,.1f} GB. {ways_out}"
        )
