"""A random linear map from one parameter's gradient to `dim` numbers, cheap to apply to its factors.

The gradient counts as a matrix. Each side is shuffled, given random signs and cut into runs of `R` entries, and a
Hadamard matrix mixes each run. Of the `R * R` pairs of a row's and a column's mixtures only the `R` like ones are
kept, which is `R` small products of the mixed factors. A count sketch then adds these entries up into `dim` sums.

The mixing makes the kept entries a fair sample, also of a gradient that is sparse or of rank one. Sketching each
side down to `sqrt(dim)` would not: its variance for rank one falls only as `1 / sqrt(dim)`.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from unigrad.contract.backend import Array, Backend
from unigrad.samples.factors import Factored, Factors, Layout, Outer

# These two and `_Draws` define the projection. Changing one makes stored projections incomparable with new ones.
_KEPT_PER_SUM = 4  # At least. The variance is at most `1 + 1 / _KEPT_PER_SUM` times a Gaussian projection's.
_LONGEST_RUN = 128

# Makes a native array of a table.
Place = Callable[[np.ndarray], Array]


class _Draws:
    """From the generator's raw bits, the one stream that NumPy promises never to change."""

    def __init__(self, *key: object) -> None:
        self._bits = np.random.PCG64(int.from_bytes(hashlib.sha256(repr(key).encode()).digest(), "big"))

    def shuffle(self, size: int, run: int) -> tuple[np.ndarray, np.ndarray]:
        """An order of `size` entries, padded to whole runs, and a sign for each: zero for the padding."""
        padded = -(-size // run) * run
        bits = self._bits.random_raw(padded)
        order = np.argsort(bits >> np.uint64(1), kind="stable")
        signs = np.where(bits & np.uint64(1), 1.0, -1.0) * (order < size)
        return (order % size).astype(np.int32), signs


class _Shuffle(NamedTuple):
    order: Array
    signs: Array  # (1, len(order))

    @staticmethod
    def placed(place: Place, order: np.ndarray, signs: np.ndarray) -> _Shuffle:
        return _Shuffle(place(order), place(signs[None]))

    def __call__(self, backend: Backend, matrix: Array) -> Array:
        return backend.xp.take(matrix, self.order, axis=1) * self.signs


class Sketch:
    """It depends on `seed`, `dim`, `name` and `shape` alone. Its tables hold a few numbers for each kept entry."""

    def __init__(self, seed: int, dim: int, name: str, shape: tuple[int, ...], place: Place) -> None:
        draws, self._dim = _Draws(seed, dim, name, shape), dim
        self._layout = height, width = _as_matrix(shape)
        longest = max(1, min(height, width, height * width // (_KEPT_PER_SUM * dim), _LONGEST_RUN))
        self._run = run = 1 << (longest.bit_length() - 1)
        self._runs = -(-height // run), -(-width // run)
        order, signs = draws.shuffle(run * math.prod(self._runs), dim)
        self._sums = _Shuffle.placed(place, order, signs / math.sqrt(run))
        if run == 1:
            return
        order, signs = draws.shuffle(height, run)
        self._rows = _Shuffle.placed(place, order, signs)
        self._columns = _Shuffle.placed(place, *draws.shuffle(width, run))
        self._hadamard = place(_hadamard(run))
        # For a lookup: each row's run, its place in that run, and its sign.
        where = np.flatnonzero(signs)[np.argsort(order[signs != 0])].astype(np.int32)
        self._row_tables = place(where // run), place(where % run), place(signs[where, None])

    @property
    def example(self) -> Array:
        return self._sums.signs

    def __call__(self, backend: Backend, factors: Factors, samples: int) -> Array:
        """`(samples, dim)`"""
        xp = backend.xp
        if self._run == 1:  # A vector, or no more than a few times `dim` numbers.
            kept = factors.full(backend)
        elif isinstance(factors, Factored) and factors.layout == Layout(1, *self._layout):
            parts = [(self._of_lookup if t.one_hot else self._of_product)(backend, t) for t in factors.terms]
            kept = sum(parts[1:], parts[0])
        else:
            kept = self._of_matrix(backend, factors.full(backend), samples)
        signed = self._sums(backend, kept)
        if backend.shape(signed)[1] == self._dim:
            return signed
        return xp.sum(xp.reshape(signed, (samples, -1, self._dim)), axis=1)

    # Three ways to the same kept entries: `(samples, R * row runs * column runs)`.

    def _of_product(self, backend: Backend, term: Outer) -> Array:
        xp, (samples, length, _) = backend.xp, backend.shape(term.columns)
        sides = []
        for shuffle, side in ((self._rows, term.rows), (self._columns, term.columns)):
            mixed = xp.reshape(self._mixed(backend, shuffle, side), (samples, -1, self._run))
            sides.append(xp.reshape(xp.matrix_transpose(mixed), (samples * self._run, length, -1)))
        return xp.reshape(backend.outer_product(*sides), (samples, -1))

    def _of_lookup(self, backend: Backend, term: Outer) -> Array:
        xp, (samples, length) = backend.xp, backend.shape(term.rows)
        indices = xp.reshape(term.rows, (-1,))
        runs, places, signs = (xp.take(table, indices, axis=0) for table in self._row_tables)
        rows = xp.reshape(xp.take(self._hadamard, places, axis=0) * signs, (-1, 1, self._run))
        columns = xp.reshape(self._mixed(backend, self._columns, term.columns), (samples * length, -1, self._run))
        products = xp.reshape(rows * columns, (samples, length, -1))
        kept = backend.scatter_rows(xp.reshape(runs, (samples, length)), products, self._runs[0])
        return self._mixtures_first(backend, kept, samples)

    def _of_matrix(self, backend: Backend, matrix: Array, samples: int) -> Array:
        xp, run = backend.xp, self._run
        matrix = xp.take(xp.reshape(matrix, (samples, *self._layout)), self._rows.order, axis=1)
        matrix = matrix * xp.reshape(self._rows.signs, (1, -1, 1))
        mixed = xp.reshape(self._mixed(backend, self._columns, matrix), (-1, run, self._runs[1], run))
        kept = xp.sum(mixed * xp.reshape(self._hadamard, (1, run, 1, run)), axis=1)
        return self._mixtures_first(backend, kept, samples)

    def _mixed(self, backend: Backend, shuffle: _Shuffle, array: Array) -> Array:
        """The last axis shuffled and mixed, as `(everything else * runs, R)`."""
        xp = backend.xp
        shuffled = shuffle(backend, xp.reshape(array, (-1, backend.shape(array)[-1])))
        return xp.matmul(xp.reshape(shuffled, (-1, self._run)), self._hadamard)

    def _mixtures_first(self, backend: Backend, kept: Array, samples: int) -> Array:
        xp = backend.xp
        return xp.reshape(xp.matrix_transpose(xp.reshape(kept, (samples, -1, self._run))), (samples, -1))


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """The squarest way to cut the axes in two, which is how convolutions and attention kernels factor too."""
    cuts = [(math.prod(shape[:axis]), math.prod(shape[axis:])) for axis in range(len(shape) + 1)]
    return min(cuts, key=max)


def _hadamard(size: int) -> np.ndarray:
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    return matrix
