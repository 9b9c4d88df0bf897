"""Inner products between samples' gradients, as accurate as those of the formed gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from unigrad import arrays
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.provisional import Provisional, any_doubtful
from unigrad.samples import norms
from unigrad.samples.factors import Dense, Factored, Factors, Outer, inner_products

_BLOCK = 1 << 21  # Numbers in an intermediate result, or half the size of the factors if that is more.


def gram(backend: Backend, pairs: Sequence[tuple[Factors, Factors]]) -> Provisional:
    """`(B, B')`, summed over the parameters, each with its two sides. Complex numbers count as pairs of reals."""
    square = all(left is right for left, right in pairs)
    ghost = [pair for pair in pairs if _kernels_are_cheaper(backend, *pair)]
    formed = [pair for pair in pairs if not _kernels_are_cheaper(backend, *pair)]

    def redo(operands: Any) -> Arrays:
        sides, rest = operands
        with backend.full_precision():
            return [_total(backend, [_carefully(backend, sides), *rest])]

    with backend.full_precision():
        rest = [_total(backend, [_by_forming(backend, *pair) for pair in formed])] if formed else []
        if not ghost:
            return Provisional(rest, None, redo, ())
        # A product can be trusted where both samples' norms can.
        sides = list(zip(*ghost, strict=True))[: 1 if square else 2]
        slack = arrays.joined(backend, [norms.quick(backend, side)[1] for side in sides])
        total = _total(backend, [*(_by_kernels(backend, *pair) for pair in ghost), *rest])  # type: ignore[arg-type]
    return Provisional([total], slack, redo, (sides, rest))


def _total(backend: Backend, parts: Arrays) -> Array:
    first, *others = arrays.widest(backend, parts)
    return sum(others, first)


def _kernels_are_cheaper(backend: Backend, left: Factors, right: Factors) -> bool:
    if isinstance(left, Dense) or isinstance(right, Dense) or left.layout != right.layout:
        return False
    layout, lengths, pairs = left.layout, (left.length(backend), right.length(backend)), left.samples * right.samples
    by_kernels = pairs * math.prod(lengths) * (layout.height + layout.width)
    by_slices = (pairs + left.samples * lengths[0] + right.samples * lengths[1]) * layout.height * layout.width
    return by_kernels <= by_slices or any(term.one_hot for term in (*left.terms, *right.terms))


def _block(backend: Backend, factors: Factored) -> int:
    return max(_BLOCK, factors.elements(backend) // 2)


def _slice_height(backend: Backend, left: Factored, right: Factored) -> int:
    row = max(left.samples, right.samples) * left.layout.groups * left.layout.width
    return min(max(1, _block(backend, left) // row), left.layout.height)


def _products(backend: Backend, left: Any, right: Any, formed: Any) -> Array:
    xp, a = backend.xp, formed(left)
    b = a if right is left else formed(right)
    if arrays.is_complex(backend, a):
        return xp.real(xp.matmul(a, xp.matrix_transpose(xp.conj(b))))
    return xp.matmul(a, xp.matrix_transpose(b))


def _by_forming(backend: Backend, left: Factors, right: Factors) -> Array:
    """Where both sides are factored alike, a few rows of every gradient at a time."""
    if isinstance(left, Dense) or isinstance(right, Dense) or left.layout != right.layout:
        return _products(backend, left, right, lambda factors: factors.full(backend))
    height, step, total = left.layout.height, _slice_height(backend, left, right), None

    def formed(start: int, factors: Factored) -> Array:
        ((rows, columns, _),) = factors.terms
        rows = rows if step == height else rows[:, :, start : min(start + step, height)]
        return backend.xp.reshape(backend.outer_product(rows, columns), (factors.samples, -1))

    for start in range(0, height, step):
        part = _products(backend, left, right, functools.partial(formed, start))
        total = part if total is None else total + part
    return total


def _by_kernels(backend: Backend, left: Factored, right: Factored) -> Array:
    return _total(backend, [_of_terms(backend, left, a, right, b) for a in left.terms for b in right.terms])


def _of_terms(backend: Backend, left: Factored, a: Outer, right: Factored, b: Outer) -> Array:
    xp, groups, rows = backend.xp, left.layout.groups, []
    lengths = backend.shape(a.columns)[1], backend.shape(b.columns)[1]
    a, b = left.pooled(backend, a), right.pooled(backend, b)
    step = max(1, _block(backend, left) // (groups * right.samples * math.prod(lengths)))
    for start in range(0, left.samples, step):
        count = min(step, left.samples - start)
        own = (backend.part(x, 1, start * lengths[0], (start + count) * lengths[0]) for x in a[:2])
        sides = inner_products(backend, a if count == left.samples else Outer(next(own), next(own), a.one_hot), b)
        kernel = sides[0] * sides[1]
        if groups * math.prod(lengths) > 1:
            kernel = xp.sum(xp.reshape(kernel, (groups, count, lengths[0], right.samples, lengths[1])), axis=(0, 2, 4))
        rows.append(xp.reshape(kernel, (count, right.samples)))
    return arrays.joined(backend, rows)


def _carefully(backend: Backend, sides: Sequence[Sequence[Factored]]) -> Array:
    """From rescaled factors, or if a sample's cancel, from formed gradients. One side stands for both."""
    xp, rescaled = backend.xp, [norms.Rescaled.of(backend, side) for side in sides]
    left, right = rescaled[0], rescaled[-1]
    parts = [
        backend.cast(_by_kernels(backend, a, b), backend.dtype(s)) * xp.reshape(s, (-1, 1)) * xp.reshape(t, (1, -1))
        for a, b, s, t in zip(left.units, right.units, left.scales, right.scales, strict=True)
    ]
    cancels = any_doubtful(backend, arrays.joined(backend, [side.slack for side in rescaled]))
    total = xp.where(cancels, 0.0, _total(backend, parts))
    for a, b in zip(sides[0], sides[-1], strict=True):
        total = _add_formed(backend, a, b, cancels, total)
    return total


def _add_formed(backend: Backend, left: Factored, right: Factored, wanted: Array, total: Array) -> Array:
    """As `_by_forming`, for lookups too, in a loop that a compiler need not unroll."""
    xp, height, step = backend.xp, left.layout.height, _slice_height(backend, left, right)

    def formed(places: Array, factors: Factored) -> Array:
        products = []
        for rows, columns, one_hot in factors.terms:
            if one_hot:
                rows = xp.equal(xp.reshape(rows, (*backend.shape(rows), 1)), xp.reshape(places, (1, 1, -1)))
            else:
                inside = xp.reshape(xp.less(places, xp.zeros_like(places) + height), (1, 1, -1))
                rows = xp.where(inside, xp.take(rows, xp.clip(places, 0, height - 1), axis=2), 0.0)
            products.append(backend.outer_product(backend.cast(rows, backend.dtype(columns)), columns))
        return xp.reshape(_total(backend, products), (factors.samples, -1))

    def add(index: Array, carry: Arrays) -> Arrays:
        places = index * step + arrays.arange(backend, step, index)
        return [_total(backend, [*carry, _products(backend, left, right, functools.partial(formed, places))])]

    return backend.repeat_where(xp.broadcast_to(wanted, (math.ceil(height / step),)), add, [total])[0]
