"""Per-sample norms from factors, as accurate as those of the formed gradients.

The quick way adds up `<a a.T, g g.T>`, the ghost norm. That loses twice as many digits to cancellation as forming
`a.T @ g` does, and its squares leave the dtype's range long before the gradient does. So it also estimates its own
error. Where that is too large the factors are rescaled, and a sample whose error is still too large is formed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unigrad import arrays
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.provisional import Provisional, doubtful
from unigrad.samples.factors import Dense, Factored, Factors, Outer, inner_products

# How many times larger than their sum the summands of a squared norm may be. The norm then keeps all but a digit.
_CANCELLATION = 32
# Times the squared factors, a squared norm at which what thousands of products lose to underflow is a rounding error.
_UNDERFLOW = {name: float(np.finfo(name).tiny / np.finfo(name).eps) * 4096 for name in ("float32", "float64")}
# The logarithm of the largest scale. Its reciprocal is still a normal number.
_LOG_RANGE = {name: int(-math.log(np.finfo(name).tiny)) - 1 for name in ("float32", "float64")}


class _Squares(NamedTuple):
    """One parameter's squared norms, and what their error grows with. All are `(B,)`."""

    parts: Arrays  # To be added up.
    summands: Arrays  # The sum of the absolute values in a part that may cancel.
    factors: Arrays  # Each one's squared norm, which multiplies whatever the other has lost to underflow.


def _squares(backend: Backend, factors: Factors) -> _Squares:
    if isinstance(factors, Dense):
        return _Squares([backend.squared_norms(factors.matrix)], [], [])
    xp, found = backend.xp, _Squares([], [], [])

    def by_sample(array: Array) -> Array:
        if backend.shape(array) == (factors.samples,):
            return array
        return xp.sum(arrays.reshaped(backend, array, (factors.samples, -1)), axis=1)

    if factors.length(backend) == 1:  # One outer product, in which nothing cancels.
        sides = [backend.squared_norms(xp.reshape(x, (-1, backend.shape(x)[2]))) for x in _reals(factors.terms[0])]
        return _Squares([by_sample(math.prod(sides[1:], start=sides[0]))], [], list(map(by_sample, sides)))
    for i, left in enumerate(factors.terms):
        for right in factors.terms[i:]:
            rows, columns = inner_products(backend, left, right)
            summands = rows * columns if left is right else 2 * rows * columns
            found.parts.append(by_sample(summands))
            found.summands.append(by_sample(xp.abs(summands)))
            if left is right:
                length = backend.shape(columns)[1]
                for side in [columns] if left.one_hot else [rows, columns]:
                    found.factors.append(by_sample(xp.reshape(side, (-1, length * length))[:, :: length + 1]))
    return found


def _reals(term: Outer) -> Arrays:
    return [term.columns] if term.one_hot else [term.rows, term.columns]


def _total_and_slack(backend: Backend, squares: Sequence[_Squares], floor: Any) -> tuple[Array, Array]:
    """The slack is negative where the total is inaccurate, and NaN where it has overflowed."""
    parts, summands, factors = ([x for own in lists for x in own] for lists in zip(*squares, strict=True))
    total, underflow = arrays.summed(backend, parts), _UNDERFLOW[min(map(backend.dtype, parts))]
    needed = (arrays.summed(backend, [*factors, total]) + floor) * underflow
    if summands:
        needed = needed + backend.cast(arrays.summed(backend, summands), backend.dtype(total)) / _CANCELLATION
    return total, total - needed


def quick(backend: Backend, factors: Sequence[Factors]) -> tuple[Array, Array]:
    """The norms over these parameters, and their slack, as in a `Provisional`."""
    total, slack = _total_and_slack(backend, [_squares(backend, own) for own in factors], 1.0)
    # Such a total has no slack, but a square root of zero would still make a derivative NaN.
    return backend.xp.sqrt(backend.xp.maximum(total, _UNDERFLOW[backend.dtype(total)])), slack


class Rescaled:
    """Each parameter's gradients as `scales[i] * units[i]`, where the squares of the units are in range."""

    def __init__(self, backend: Backend, factors: Sequence[Factors]) -> None:
        xp = backend.xp
        self.units, scales, found = zip(*(_rescaled(backend, own) for own in factors), strict=True)
        self.scales, sizes = arrays.widest(backend, scales), arrays.widest(backend, found)
        largest = _or_one(backend, functools.reduce(xp.maximum, sizes))
        shares = [(size / largest) * (size / largest) for size in sizes]
        squares = [
            _Squares(*([backend.cast(x, backend.dtype(share)) * share for x in own] for own in _squares(backend, unit)))
            for unit, share in zip(self.units, shares, strict=True)
        ]
        total, self.slack = _total_and_slack(backend, squares, arrays.summed(backend, shares))
        self.norms = largest * xp.where(_is_zero(backend, total), total, xp.sqrt(_or_one(backend, xp.abs(total))))


def _is_zero(backend: Backend, array: Array) -> Array:
    return backend.xp.equal(array, backend.xp.zeros_like(array))


def _or_one(backend: Backend, array: Array) -> Array:
    return backend.xp.where(_is_zero(backend, array), backend.xp.ones_like(array), array)


def _rescaled(backend: Backend, factors: Factors) -> tuple[Factors, Array, Array]:
    """The units, their scale, and the gradient's rough size: the scale again, or zero where a factor is."""
    xp = backend.xp
    if isinstance(factors, Dense):
        unit, scale, size = _rescaled_array(backend, factors.matrix, backend.shape(factors.matrix)[0])
        return Dense(unit), scale, size
    terms, scales, sizes = [], [], []
    for term in factors.terms:
        units, own, present = zip(*(_rescaled_array(backend, x, factors.samples) for x in _reals(term)), strict=True)
        terms.append(Outer(term.rows if term.one_hot else units[0], units[-1], term.one_hot))
        scales.append(math.prod(own))
        sizes.append(math.prod(present))
    if len(terms) == 1:
        return factors._replace(terms=tuple(terms)), scales[0], sizes[0]
    size = xp.maximum(*sizes)
    scale = _or_one(backend, size)
    terms = [t._replace(columns=_times(backend, t.columns, own / scale)) for t, own in zip(terms, scales, strict=True)]
    return factors._replace(terms=tuple(terms)), scale, size


def _rescaled_array(backend: Backend, array: Array, samples: int) -> tuple[Array, Array, Array]:
    xp = backend.xp
    if not arrays.size(backend, array):
        zeros = xp.abs(arrays.zeros(backend, (samples,), array))
        return array, zeros + 1, zeros
    largest = xp.max(xp.abs(xp.reshape(array, (samples, -1))), axis=1)
    limit = float(_LOG_RANGE[backend.dtype(largest)])
    # By way of an integer, so that the scale has no derivative, which could overflow.
    logarithm = backend.cast(xp.clip(xp.log(_or_one(backend, largest)), -limit, limit), "int32")
    scale = xp.exp(backend.cast(logarithm, backend.dtype(largest)))
    return _times(backend, array, 1 / scale), scale, xp.where(_is_zero(backend, largest), xp.zeros_like(scale), scale)


def _times(backend: Backend, array: Array, by_sample: Array) -> Array:
    xp, column = backend.xp, backend.xp.reshape(backend.cast(by_sample, backend.dtype(array)), (-1, 1))
    return xp.reshape(xp.reshape(array, (backend.shape(column)[0], -1)) * column, backend.shape(array))


def careful(
    backend: Backend, factors: Sequence[Factors], sums: Callable[[Rescaled, Array], Arrays] = lambda *_: []
) -> Arrays:
    """Sums over the samples, and last the norms. `sums(rescaled, left_out)` gives those of some samples."""
    xp, whole = backend.xp, Rescaled(backend, factors)
    inaccurate = doubtful(backend, whole.slack)
    results = [*sums(whole, inaccurate), whole.norms]
    if not any(isinstance(own, Factored) for own in factors):
        return results  # Only a gradient that is not finite can be inaccurate here.
    indices = arrays.arange(backend, backend.shape(inaccurate)[0], inaccurate)

    def add_formed(index: Array, carry: Arrays) -> Arrays:
        one = Rescaled(backend, [Dense(own.sample(backend, index).full(backend)) for own in factors])
        totals = [a + b for a, b in zip(carry[:-1], sums(one, doubtful(backend, one.slack)), strict=True)]
        return [*totals, xp.where(xp.equal(indices, index), one.norms, carry[-1])]

    return backend.repeat_where(inaccurate, add_formed, results)


def of_groups(backend: Backend, groups: Sequence[Sequence[Factors]]) -> Provisional:
    """The norms over each group of parameters."""

    def redo(operands: Any) -> Arrays:
        with backend.full_precision():
            return [
                Provisional([norms], slack, functools.partial(careful, backend), group).settled(backend)[0]
                for (norms, slack), group in operands
            ]

    with backend.full_precision():
        found = [quick(backend, group) for group in groups]
    slack = arrays.joined(backend, arrays.widest(backend, [own for _, own in found]))
    return Provisional([norms for norms, _ in found], slack, redo, list(zip(found, groups, strict=True)))
