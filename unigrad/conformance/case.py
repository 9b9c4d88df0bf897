"""A case: a net and the data to run it on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from .nets import Net
from .reference import Array

Draw = Callable[[np.random.Generator], Array]


def floats(*shape: int, low: float = -1.5, high: float = 1.5) -> Draw:
    return lambda rng: rng.uniform(low, high, shape).astype(np.float32).astype(np.float64)


def ids(*shape: int, below: int) -> Draw:
    """Token ids in which the first sample repeats one and holds id 0."""

    def draw(rng: np.random.Generator) -> Array:
        tokens = rng.integers(0, below, shape)
        tokens[0, :3] = [tokens[0, 0], tokens[0, 0], 0]
        return tokens

    return draw


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    net: Net
    inputs: tuple[Draw, ...]
    loss: str | None = "mse"
    training: bool = False
    dtype: str = "float32"
    layer: str | None = None  # the layer for `layer_grad` and `output=`


def in_float64(case: Case) -> Case:
    return replace(case, name=f"{case.name}_float64", dtype="float64")


def direction(*shape: int) -> Array:
    """A fixed tangent or cotangent."""
    return floats(*shape)(np.random.default_rng(7))
