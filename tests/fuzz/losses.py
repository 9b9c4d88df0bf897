"""Losses with their cotangents in NumPy, so that no framework's loss is its own reference."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.fuzz.framework import CLASSES

TINY = 1e-22  # The squares of such gradients underflow in float32.


class Loss(NamedTuple):
    targets: Callable  # (rng, size) -> targets
    formula: Callable  # (output, targets) -> value and cotangent, in the output's dtype
    saturates: bool = False  # Its curvature is `p - p * p`, which cancels.


def _labels(rng, size):
    return rng.integers(CLASSES, size=size).astype("int32")


def _uniform(rng, size):
    return rng.random((size, CLASSES), "float32")


def _normal(rng, size):
    return rng.standard_normal((size, CLASSES), "float32")


def _cross_entropy(z, y):
    weights = np.eye(CLASSES, dtype=z.dtype)[y] if y.ndim == 1 else y
    shifted = z - z.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return -(weights * log_p).sum() / len(z), (np.exp(log_p) * weights.sum(1, keepdims=True) - weights) / len(z)


def _binary_cross_entropy(z, y):
    return (np.logaddexp(0, z) - y * z).mean(), (np.exp(-np.logaddexp(0, -z)) - y) / z.size


LOSSES = {
    "labels": Loss(_labels, _cross_entropy, True),
    "soft_labels": Loss(_uniform, _cross_entropy, True),  # They do not sum to one.
    "binary": Loss(_uniform, _binary_cross_entropy, True),
    "mse": Loss(_normal, lambda z, y: (((z - y) ** 2).mean(), 2 * (z - y) / z.size)),
    "squares": Loss(_normal, lambda z, y: (((z * y) ** 2).sum(), 2 * z * y * y)),
    "tiny": Loss(_normal, lambda z, y: (((z - y) ** 2).sum() * TINY, 2 * (z - y) * TINY)),
    "sum": Loss(lambda rng, size: None, lambda z, y: (z.sum(), np.ones_like(z))),
}

# What every backend takes as `loss=` for each formula.
NEUTRAL = {
    "labels": "cross_entropy",
    "soft_labels": "cross_entropy",
    "binary": "binary_cross_entropy",
    "mse": "mse",
    "squares": lambda z, y: (z * y) ** 2,
    "tiny": lambda z, y: (z - y) ** 2 * TINY,
    "sum": None,
}
