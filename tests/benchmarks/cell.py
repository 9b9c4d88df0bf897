"""What a benchmark group is made of."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

BACKENDS = ("torch", "tensorflow", "mxnet", "jax")
GPU_BACKENDS = ("torch", "jax")
OURS = ("direct", "prepared", "numpy")
UNCOMPILED = ("eager", "standard", "ghost")
PEERS = (*UNCOMPILED, "compiled")


@dataclass(frozen=True)
class Way:
    """One contender. Ratios are taken against the fastest right way that has a role.

    Roles: unigrad's "direct", "prepared" and "numpy" (direct, on NumPy inputs); native "eager" and
    "compiled" code; the framework's "standard" call; Opacus's "ghost" clipping; a "wrapper" such as
    EagerPy; and "batch", a plain batch gradient, which is a yardstick and has another value.
    """

    name: str
    role: str
    run: Callable[[], object]
    thorough_only: bool = False  # takes too long to compile or run for the default benchmark


@dataclass(frozen=True)
class Cell:
    """Ways to one value. The first peer that runs gives the reference."""

    call: str
    model: str
    size: str
    ways: Callable[[], list[Way]]
    tolerance: float = 5e-3  # relative L2; in float32 a few units land on the other side of a kink
    memory_only: bool = False  # no peer and no repeats: one run gives the time and the peak
    devices: tuple[str, ...] = ("cpu", "gpu")


def lazy(build):
    """The function that `build` returns, built on first use, so that a failure stays with its way."""
    built = functools.cache(build)
    return lambda *args: built()(*args)
