"""The sum of clipped per-sample gradients. Each weight multiplies the very factors whose norm it comes from."""

import math
from collections.abc import Sequence

import numpy as np

from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.provisional import Provisional, doubtful
from unigrad.samples import norms
from unigrad.samples.factors import Factors

# From this bound on, no weight of a sample with a quick norm underflows, nor does what it makes of a factor.
_SMALLEST_QUICK_BOUND = 1e-12


def clipped_sums(
    backend: Backend, factors: Sequence[Factors], shapes: Sequence[tuple[int, ...]], max_norm: float
) -> Provisional:
    """Each parameter's sum in its shape, and last the samples' norms."""
    xp = backend.xp

    def weighted(factors: Sequence[Factors], weights: Arrays) -> Arrays:
        sums = (own.weighted_sum(backend, weight) for own, weight in zip(factors, weights, strict=True))
        return [xp.reshape(own, shape) for own, shape in zip(sums, shapes, strict=True)]

    def rescaled_sums(rescaled: norms.Rescaled, left_out: Array) -> Arrays:
        root = _root_of_weights(backend, rescaled.norms, max_norm)
        # Multiplied by zero, a gradient that is not finite still shows.
        return weighted(rescaled.units, [xp.where(left_out, 0.0, scale * root * root) for scale in rescaled.scales])

    def redo(factors: Sequence[Factors]) -> Arrays:
        with backend.full_precision():
            return norms.careful(backend, factors, rescaled_sums)

    def redo_traced() -> Arrays:
        with backend.full_precision():
            trusted = weighted(factors, [xp.where(doubtful(backend, slack), 0.0, weights)] * len(factors))
            return norms.amended(backend, factors, slack, [*trusted, found], rescaled_sums)

    with backend.full_precision():
        found, slack = norms.quick(backend, factors)
        slack = slack if max_norm >= _SMALLEST_QUICK_BOUND else -xp.ones_like(slack)
        weights = 1 / xp.clip(found * (1 / max(max_norm, _SMALLEST_QUICK_BOUND)), min=1.0)
        sums = weighted(factors, [weights] * len(factors))
    return Provisional([*sums, found], slack, redo, factors, redo_traced)


def _root_of_weights(backend: Backend, found: Array, max_norm: float) -> Array:
    """The weights themselves may underflow. A norm that has overflowed gets NaN: zero would drop its sample quietly."""
    xp = backend.xp
    bound = xp.zeros_like(found) + min(max_norm, float(np.finfo(backend.dtype(found)).max))
    root = xp.where(xp.less(bound, found), xp.sqrt(bound) / xp.sqrt(xp.maximum(found, bound)), 1.0)
    return xp.where(xp.isfinite(found), root, math.nan)
