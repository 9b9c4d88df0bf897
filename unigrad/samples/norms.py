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
from unigrad.samples.factors import Dense, Factors, Outer, inner_products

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
    return backend.xp.sqrt(backend.xp.clip(total, min=_UNDERFLOW[backend.dtype(total)])), slack


class Rescaled(NamedTuple):
    """Each parameter's gradients as `scales[i] * units[i]`, where the squares of the units are in range."""

    units: Sequence[Any]  # Factors of the same kinds.
    scales: Arrays
    norms: Array
    slack: Array

    @staticmethod
    def of(backend: Backend, factors: Sequence[Factors]) -> Rescaled:
        units, scales, found = zip(*(_rescaled(backend, own) for own in factors), strict=True)
        sizes = arrays.widest(backend, found)
        largest = _or_one(backend, functools.reduce(backend.xp.maximum, sizes))
        shares = [(size / largest) * (size / largest) for size in sizes]
        squares = [
            _Squares(*([backend.cast(x, backend.dtype(share)) * share for x in own] for own in _squares(backend, unit)))
            for unit, share in zip(units, shares, strict=True)
        ]
        total, slack = _total_and_slack(backend, squares, arrays.summed(backend, shares))
        return Rescaled(units, arrays.widest(backend, scales), largest * _root(backend, total), slack)

    @staticmethod
    def formed(backend: Backend, factors: Sequence[Factors], index: Array) -> Rescaled:
        """One sample in full, with one scale for all parameters."""
        rows = [own.sample(backend, index).full(backend) for own in factors]
        scale = _scale(backend, _largest(backend, rows, 1))
        units = [Dense(_times(backend, row, 1 / scale)) for row in rows]
        total = arrays.summed(backend, [backend.squared_norms(unit.matrix) for unit in units])
        return Rescaled(units, [scale] * len(units), scale * _root(backend, total), total)


def _root(backend: Backend, total: Array) -> Array:
    """Without a square root of zero, whose derivative would be NaN."""
    xp = backend.xp
    return xp.where(_is_zero(backend, total), total, xp.sqrt(_or_one(backend, xp.abs(total))))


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
    largest = _largest(backend, [array], samples)
    scale = _scale(backend, largest)
    return _times(backend, array, 1 / scale), scale, backend.xp.where(_is_zero(backend, largest), largest, scale)


def _largest(backend: Backend, parts: Arrays, samples: int) -> Array:
    """Each sample's largest magnitude."""
    xp = backend.xp
    maxima = [
        xp.max(xp.abs(xp.reshape(x, (samples, -1))), axis=1)
        if arrays.size(backend, x)
        else xp.abs(arrays.zeros(backend, (samples,), x))
        for x in parts
    ]
    return functools.reduce(xp.maximum, arrays.widest(backend, maxima))


def _scale(backend: Backend, largest: Array) -> Array:
    xp, limit = backend.xp, float(_LOG_RANGE[backend.dtype(largest)])
    # By way of an integer, so that the scale has no derivative, which could overflow.
    logarithm = backend.cast(xp.clip(xp.log(_or_one(backend, largest)), -limit, limit), "int32")
    return xp.exp(backend.cast(logarithm, backend.dtype(largest)))


def _times(backend: Backend, array: Array, by_sample: Array) -> Array:
    if not arrays.size(backend, array):
        return array
    xp, column = backend.xp, backend.xp.reshape(backend.cast(by_sample, backend.dtype(array)), (-1, 1))
    return xp.reshape(xp.reshape(array, (backend.shape(column)[0], -1)) * column, backend.shape(array))


# `(rescaled, left_out) -> sums over the samples that are not left out`
Sums = Callable[[Rescaled, Array], Arrays]


def careful(backend: Backend, factors: Sequence[Factors], sums: Sums = lambda *_: []) -> Arrays:
    """Sums over the samples, and last the norms."""
    whole = Rescaled.of(backend, factors)
    inaccurate = doubtful(backend, whole.slack)
    return _with_formed(backend, factors, inaccurate, [*sums(whole, inaccurate), whole.norms], sums)


def amended(
    backend: Backend, factors: Sequence[Factors], slack: Array, results: Arrays, sums: Sums = lambda *_: []
) -> Arrays:
    """As `careful`, from quick results whose sums leave the doubtful samples out.

    It forms all of those but the zeros: rescaling the factors first would take several times as long to compile.
    """
    xp, samples = backend.xp, backend.shape(slack)[0]
    sizes = []
    for own in factors:
        for sides in [[own.matrix]] if isinstance(own, Dense) else map(_reals, own.terms):
            maxima = [_largest(backend, [side], samples) for side in sides]
            sizes.append(math.prod(xp.sign(x) + 0 * x for x in maxima))  # Infinity times zero is NaN.
    zero = _is_zero(backend, arrays.summed(backend, sizes))
    wanted = xp.logical_and(doubtful(backend, slack), xp.logical_not(zero))
    return _with_formed(backend, factors, wanted, [*results[:-1], xp.where(zero, 0.0, results[-1])], sums)


def _with_formed(backend: Backend, factors: Sequence[Factors], wanted: Array, results: Arrays, sums: Sums) -> Arrays:
    xp, indices = backend.xp, arrays.arange(backend, backend.shape(wanted)[0], wanted)

    def add(index: Array, carry: Arrays) -> Arrays:
        one = Rescaled.formed(backend, factors, index)
        totals = [a + b for a, b in zip(carry[:-1], sums(one, doubtful(backend, one.slack)), strict=True)]
        return [*totals, xp.where(xp.equal(indices, index), one.norms, carry[-1])]

    return backend.repeat_where(wanted, add, results)


def of_groups(backend: Backend, groups: Sequence[Sequence[Factors]]) -> Provisional:
    """The norms over each group of parameters."""

    def redo(operands: Any) -> Arrays:
        with backend.full_precision():
            return [
                Provisional([norms], slack, functools.partial(careful, backend), group).settled(backend)[0]
                for (norms, slack), group in operands
            ]

    def redo_traced() -> Arrays:
        with backend.full_precision():
            return [amended(backend, group, slack, [norms])[0] for (norms, slack), group in operands]

    with backend.full_precision():
        found = [quick(backend, group) for group in groups]
    operands = list(zip(found, groups, strict=True))
    slack = arrays.joined(backend, arrays.widest(backend, [own for _, own in found]))
    return Provisional([norms for norms, _ in found], slack, redo, operands, redo_traced)
