"""`projected_grad`: per-sample gradients, compressed so that they keep their inner products."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np

from unigrad import arrays, memory
from unigrad.arguments.selection import select_params
from unigrad.call import Call
from unigrad.calls.per_sample import no_norms
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Array, Backend
from unigrad.errors import ArgumentError, ArgumentTypeError
from unigrad.samples.factors import Dense
from unigrad.samples.methods import Chunk, Samples
from unigrad.samples.sketch import Sketch

CACHE_SIZE = 4  # Projections whose tables are kept.


@public
def projected_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    dim: int,
    seed: int = 0,
    loss: Any = None,
    params: Any = None,
    chunk_size: int | None = None,
    method: str = "auto",
    **options: Unpack[Options],
) -> Any:
    """`(B, dim)` random projections of `per_sample_grad`'s rows, whose inner products estimate `grad_gram`.

    The projection depends only on `seed`, `dim` and the selected parameters' names and shapes.
    """
    dim, seed = _integer("dim", dim, 1), _integer("seed", seed, 0)
    with Call(model, inputs, targets, loss=loss, **options) as call:
        backend, wanted = call.backend, select_params(call.models, params)
        samples = Samples(call, wanted, method, chunk_size)
        memory.require(
            4 * max(samples.size, len(samples.variables)) * dim,
            backend.capacity(samples.variables[0]),
            "Lower dim, or pass fewer samples.",
        )
        parameters = tuple(
            _Parameter(call.models.slots[i].name, backend.shape(x), backend.dtype(x), backend.device(x))
            for i, x in zip(wanted.slots, samples.variables, strict=True)
        )
        projection = _cached(_Projection(backend.name, seed, dim, parameters))
        if not projection.sketches:
            projection = projection.drawn(backend, samples.variables)
        rows = list(samples.map(_project, projection)) or [_zeros(call, 0, dim, samples.variables)]
        return call.finish(call.deliver([arrays.joined(backend, rows)])[0], samples.seen)


@dataclass(frozen=True)
class _Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: Hashable

    def sketches(self, backend: Backend, seed: int, dim: int, like: Array) -> list[Sketch]:
        """One, or for a complex parameter one for each of its two parts, or none for an empty one."""

        def place(table: np.ndarray) -> Array:
            real = "float64" if self.dtype in ("float64", "complex128") else "float32"
            return backend.from_numpy(table, real if table.dtype.kind == "f" else "int32", like)

        names = [self.name, f"{self.name}.imag"] if self.dtype.startswith("complex") else [self.name]
        return [Sketch(seed, dim, name, tuple(map(int, self.shape)), place) for name in names if all(self.shape)]


@dataclass(frozen=True)
class _Projection:
    backend: str
    seed: int
    dim: int
    parameters: tuple[_Parameter, ...]
    sketches: list[list[Sketch]] = field(default_factory=list, compare=False)

    def drawn(self, backend: Backend, variables: list[Array]) -> _Projection:
        """With its tables. They are kept for later calls unless they belong to the caller's trace."""
        sketches = [
            parameter.sketches(backend, self.seed, self.dim, x if backend.is_concrete(x) else None)
            for parameter, x in zip(self.parameters, variables, strict=True)
        ]
        if all(backend.is_concrete(sketch.example) for own in sketches for sketch in own):
            self.sketches[:] = sketches
        return _Projection(self.backend, self.seed, self.dim, self.parameters, sketches)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _cached(projection: _Projection) -> _Projection:
    """The first equal one, which may have its tables."""
    return projection


def _project(call: Call, chunk: Chunk, projection: _Projection) -> Array:
    backend, total = call.backend, None
    dtype = "float64" if any(p.dtype in ("float64", "complex128") for p in projection.parameters) else "float32"
    for factors, sketches in zip(chunk.factors, projection.sketches, strict=True):
        if factors is None:
            continue
        parts = [factors.widened(backend)]
        if len(sketches) == 2:
            matrix = factors.full(backend)
            parts = [Dense(backend.xp.real(matrix)), Dense(backend.xp.real(matrix * -1j))]
        for sketch, part in zip(sketches, parts, strict=False):
            with backend.full_precision():
                own = backend.cast(sketch(backend, part, chunk.size), dtype)
            total = own if total is None else total + own
    return _zeros(call, chunk.size, projection.dim, chunk.variables) if total is None else total


def _zeros(call: Call, size: int, dim: int, variables: list[Array]) -> Array:
    return arrays.zeros(call.backend, (size, dim), no_norms(call, 1, variables))


def _integer(argument: str, value: Any, least: int) -> int:
    message = f"{argument} must be an integer of at least {least}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise ArgumentTypeError(message)
    if value < least:
        raise ArgumentError(message)
    return int(value)
