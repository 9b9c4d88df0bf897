"""One parameter's per-sample gradients, as a sum of outer products that is seldom formed, and their algebra."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from unigrad import arrays
from unigrad.contract.backend import Array, Backend

_BLOCK = 1 << 21  # Numbers in a Gram matrix's intermediate result, or the size of the factors if that is more.


class Layout(NamedTuple):
    """How `(groups, height, width)` becomes the parameter: reshaped to `split`, permuted by `axes`, reshaped."""

    groups: int
    height: int
    width: int
    split: tuple[int, ...] = ()
    axes: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.groups * self.height * self.width

    def arrange(self, backend: Backend, product: Array, samples: int) -> Array:
        """`(samples, size)` in the parameter's order."""
        if self.axes:
            product = backend.xp.reshape(product, (samples, *self.split))
            product = backend.xp.permute_dims(product, (0, *(axis + 1 for axis in self.axes)))
        return backend.xp.reshape(product, (samples, self.size))


class Outer(NamedTuple):
    """`rows[n].T @ columns[n]`, for `n` over samples and then groups."""

    rows: Array  # (N, T, height), or for a lookup (N, T): the places of one-hot rows.
    columns: Array  # (N, T, width)
    one_hot: bool = False

    @staticmethod
    def joined(backend: Backend, terms: Sequence[Outer], axis: int) -> Outer:
        rows, columns = (arrays.joined(backend, [term[side] for term in terms], axis) for side in (0, 1))
        return Outer(rows, columns, terms[0].one_hot)


class Dense(NamedTuple):
    """Gradients in full."""

    matrix: Array  # (B, size)

    def full(self, backend: Backend) -> Array:
        return self.matrix

    def widened(self, backend: Backend) -> Dense:
        return Dense(arrays.widened(backend, self.matrix))

    def squared_norms(self, backend: Backend) -> Array:
        return backend.squared_norms(self.matrix)

    def weighted_sum(self, backend: Backend, weights: Array) -> Array:
        weights = backend.cast(weights, backend.dtype(self.matrix))
        return backend.xp.matmul(backend.xp.reshape(weights, (1, -1)), self.matrix)

    def elements(self, backend: Backend) -> int:
        return arrays.size(backend, self.matrix)


class Factored(NamedTuple):
    terms: tuple[Outer, ...]  # At most one with plain rows and one with one-hot rows.
    layout: Layout
    samples: int

    @staticmethod
    def joined(backend: Backend, chunks: Sequence[Factors | None]) -> Factored | None:
        """The chunks' samples together, if all are factored alike."""
        alike = [chunk for chunk in chunks if isinstance(chunk, Factored)]
        forms = {(c.layout, *((t.one_hot, backend.shape(t.columns)[1]) for t in c.terms)) for c in alike}
        if len(alike) < len(chunks) or len(forms) > 1:
            return None
        terms = [Outer.joined(backend, own, axis=0) for own in zip(*(chunk.terms for chunk in alike), strict=True)]
        return Factored(tuple(terms), alike[0].layout, sum(chunk.samples for chunk in alike))

    def full(self, backend: Backend) -> Array:
        products = [_product(backend, term, self.layout.height) for term in self.terms]
        return self.layout.arrange(backend, sum(products[1:], products[0]), self.samples)

    def widened(self, backend: Backend) -> Factored:
        terms = [
            Outer(arrays.widened(backend, rows), arrays.widened(backend, columns), hot)
            for rows, columns, hot in self.terms
        ]
        return self._replace(terms=tuple(terms))

    def squared_norms(self, backend: Backend) -> Array:
        xp, total = backend.xp, None
        for i, left in enumerate(self.terms):
            for right in self.terms[i:]:
                if left is right and backend.shape(left.columns)[1] == 1:
                    part = backend.squared_norms(xp.reshape(left.columns, (-1, self.layout.width)))
                    if not left.one_hot:
                        part = part * backend.squared_norms(xp.reshape(left.rows, (-1, self.layout.height)))
                else:
                    part = xp.sum(_kernel(backend, left, right), axis=(1, 2))
                part = part if left is right else 2 * part
                total = part if total is None else total + part
        if self.layout.groups > 1:
            total = xp.sum(xp.reshape(total, (self.samples, self.layout.groups)), axis=1)
        return xp.abs(total)  # Rounding can take a sum that cancels below zero.

    def weighted_sum(self, backend: Backend, weights: Array) -> Array:
        xp, terms = backend.xp, []
        weights = xp.reshape(backend.cast(weights, backend.dtype(self.terms[0].columns)), (self.samples, 1))
        for term in self.terms:
            side = "columns" if term.one_hot or self.layout.width <= self.layout.height else "rows"
            smaller = getattr(term, side)
            scaled = xp.reshape(xp.reshape(smaller, (self.samples, -1)) * weights, backend.shape(smaller))
            terms.append(self._pooled(backend, term._replace(**{side: scaled})))
        return Factored(tuple(terms), self.layout, 1).full(backend)

    def elements(self, backend: Backend) -> int:
        return sum(arrays.size(backend, x) for term in self.terms for x in term[:2])

    def length(self, backend: Backend) -> int:
        return sum(backend.shape(term.columns)[1] for term in self.terms)

    def _pooled(self, backend: Backend, term: Outer) -> Outer:
        """The term as that of one sample, with all samples' rows one after another."""

        def pool(array: Array) -> Array:
            _, length, *rest = backend.shape(array)
            if self.layout.groups > 1:
                array = backend.xp.reshape(array, (self.samples, self.layout.groups, -1))
                array = backend.xp.permute_dims(array, (1, 0, 2))
            return backend.xp.reshape(array, (self.layout.groups, self.samples * length, *rest))

        return Outer(pool(term.rows), pool(term.columns), term.one_hot)


Factors = Dense | Factored


def gram(backend: Backend, left: Factors, right: Factors) -> Array:
    """`(B, B')` inner products. Complex gradients count as pairs of real numbers."""
    xp = backend.xp
    if isinstance(left, Dense) or isinstance(right, Dense) or left.layout != right.layout:
        a = left.full(backend)
        b = a if right is left else right.full(backend)
        if arrays.is_complex(backend, a):
            return xp.real(xp.matmul(a, xp.matrix_transpose(xp.conj(b))))
        return xp.matmul(a, xp.matrix_transpose(b))
    layout, lengths = left.layout, (left.length(backend), right.length(backend))
    block = max(_BLOCK, left.elements(backend) // 2)
    pairs = left.samples * right.samples
    by_kernels = pairs * math.prod(lengths) * (layout.height + layout.width)
    by_slices = (pairs + left.samples * lengths[0] + right.samples * lengths[1]) * layout.height * layout.width
    if by_slices < by_kernels and not any(term.one_hot for term in (*left.terms, *right.terms)):
        return _gram_by_slices(backend, left, right, block)
    parts = [_gram_by_kernels(backend, left, a, right, b, block) for a in left.terms for b in right.terms]
    return sum(parts[1:], parts[0])


def _gram_by_slices(backend: Backend, left: Factored, right: Factored, block: int) -> Array:
    """Form a few rows of every gradient at a time."""
    xp, layout, total = backend.xp, left.layout, None
    step = max(1, block // (max(left.samples, right.samples) * layout.groups * layout.width))

    def formed(factors: Factored, start: int) -> Array:
        rows, columns, _ = factors.terms[0]
        rows = rows if step >= layout.height else rows[:, :, start : min(start + step, layout.height)]
        return xp.reshape(backend.outer_product(rows, columns), (factors.samples, -1))

    for start in range(0, layout.height, step):
        a = formed(left, start)
        part = xp.matmul(a, xp.matrix_transpose(a if right is left else formed(right, start)))
        total = part if total is None else total + part
    return total


def _gram_by_kernels(backend: Backend, left: Factored, a: Outer, right: Factored, b: Outer, block: int) -> Array:
    xp, groups, rows = backend.xp, left.layout.groups, []
    lengths = backend.shape(a.columns)[1], backend.shape(b.columns)[1]
    a, b = left._pooled(backend, a), right._pooled(backend, b)
    step = max(1, block // (groups * right.samples * math.prod(lengths)))
    for start in range(0, left.samples, step):
        count = min(step, left.samples - start)
        own = (backend.part(x, 1, start * lengths[0], (start + count) * lengths[0]) for x in a[:2])
        kernel = _kernel(backend, a if count == left.samples else Outer(next(own), next(own), a.one_hot), b)
        if groups * math.prod(lengths) > 1:
            kernel = xp.sum(xp.reshape(kernel, (groups, count, lengths[0], right.samples, lengths[1])), axis=(0, 2, 4))
        rows.append(xp.reshape(kernel, (count, right.samples)))
    return arrays.joined(backend, rows)


def _product(backend: Backend, term: Outer, height: int) -> Array:
    if term.one_hot:
        return backend.scatter_rows(term.rows, term.columns, height)
    return backend.outer_product(term.rows, term.columns)


def _kernel(backend: Backend, left: Outer, right: Outer) -> Array:
    """`(N, T, T')`: the inner product of each of one term's outer products with each of the other's."""
    xp = backend.xp
    if left.one_hot and not right.one_hot:
        return xp.matrix_transpose(_kernel(backend, right, left))
    columns = xp.matmul(left.columns, xp.matrix_transpose(right.columns))
    if not right.one_hot:
        return columns * xp.matmul(left.rows, xp.matrix_transpose(right.rows))
    count, length, other = shape = backend.shape(columns)
    places = xp.broadcast_to(xp.reshape(right.rows, (count, 1, other)), shape)
    if not left.one_hot:
        return columns * xp.take_along_axis(left.rows, places, axis=2)
    same = xp.equal(xp.broadcast_to(xp.reshape(left.rows, (count, length, 1)), shape), places)
    return columns * backend.cast(same, backend.dtype(columns))
