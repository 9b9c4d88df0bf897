"""One parameter's per-sample gradients, as a sum of outer products that is seldom formed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unigrad import arrays
from unigrad.contract.backend import Array, Backend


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

    def sample(self, backend: Backend, index: Array) -> Dense:
        return Dense(backend.xp.take(self.matrix, index, axis=0))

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

    def sample(self, backend: Backend, index: Array) -> Factored:
        """The one sample at `index`, an integer array of shape (1,)."""
        xp, groups = backend.xp, self.layout.groups
        places = index * groups + arrays.arange(backend, groups, index)
        terms = [Outer(xp.take(a, places, axis=0), xp.take(b, places, axis=0), hot) for a, b, hot in self.terms]
        return Factored(tuple(terms), self.layout, 1)

    def weighted_sum(self, backend: Backend, weights: Array) -> Array:
        xp, terms = backend.xp, []
        weights = xp.reshape(backend.cast(weights, backend.dtype(self.terms[0].columns)), (self.samples, 1))
        for term in self.terms:
            side = "columns" if term.one_hot or self.layout.width <= self.layout.height else "rows"
            smaller = getattr(term, side)
            scaled = xp.reshape(xp.reshape(smaller, (self.samples, -1)) * weights, backend.shape(smaller))
            terms.append(self.pooled(backend, term._replace(**{side: scaled})))
        return Factored(tuple(terms), self.layout, 1).full(backend)

    def elements(self, backend: Backend) -> int:
        return sum(arrays.size(backend, x) for term in self.terms for x in term[:2])

    def length(self, backend: Backend) -> int:
        return sum(backend.shape(term.columns)[1] for term in self.terms)

    def pooled(self, backend: Backend, term: Outer) -> Outer:
        """The term as that of one sample, with all samples' rows one after another."""

        def pool(array: Array) -> Array:
            _, length, *rest = backend.shape(array)
            if self.layout.groups > 1:
                array = backend.xp.reshape(array, (self.samples, self.layout.groups, -1))
                array = backend.xp.permute_dims(array, (1, 0, 2))
            return backend.xp.reshape(array, (self.layout.groups, self.samples * length, *rest))

        return Outer(pool(term.rows), pool(term.columns), term.one_hot)


Factors = Dense | Factored


def _product(backend: Backend, term: Outer, height: int) -> Array:
    if term.one_hot:
        return backend.scatter_rows(term.rows, term.columns, height)
    return backend.outer_product(term.rows, term.columns)


def inner_products(backend: Backend, left: Outer, right: Outer) -> tuple[Array, Array]:
    """`(N, T, T')` for the rows, and for the columns. Their product holds those of the terms' outer products."""
    xp = backend.xp
    if left.one_hot and not right.one_hot:
        rows, columns = inner_products(backend, right, left)
        return xp.matrix_transpose(rows), xp.matrix_transpose(columns)
    columns = xp.matmul(left.columns, xp.matrix_transpose(right.columns))
    if not right.one_hot:
        return xp.matmul(left.rows, xp.matrix_transpose(right.rows)), columns
    count, length, other = shape = backend.shape(columns)
    places = xp.broadcast_to(xp.reshape(right.rows, (count, 1, other)), shape)
    if not left.one_hot:
        return xp.take_along_axis(left.rows, places, axis=2), columns
    same = xp.equal(xp.broadcast_to(xp.reshape(left.rows, (count, length, 1)), shape), places)
    return backend.cast(same, backend.dtype(columns)), columns
