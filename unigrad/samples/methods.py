"""Per-sample gradients, chunk by chunk, by the fastest method that is right for the model."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from unigrad import arrays, nests, sweeps
from unigrad.arguments.selection import Wanted
from unigrad.call import Call, Seen
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.derivatives import Function
from unigrad.errors import BatchStatisticsError, Defeated, Diverged, TooLargeError, UnsupportedError, check_choice, log
from unigrad.point import Point
from unigrad.samples.batch import Batch, Split, as_stacked, check_chunk_size, first_state, joined, merged
from unigrad.samples.factors import Dense, Factors
from unigrad.samples.rules import factorise

# Numbers that a chunk may hold as whole gradients, where the result is not the gradients themselves.
FULL_GRADIENT_BUDGET = 1 << 25
# Samples times outputs in one backward pass of a Jacobian.
MAX_ROWS = 2048


class Chunk(NamedTuple):
    """The gradients of some samples: for each parameter its factors, made when asked for, or `None`."""

    size: int
    factors: Iterator[Factors | None]
    variables: Arrays

    def widened(self, backend: Backend) -> list[Factors | None]:
        """All the factors, in at least float32."""
        return [own and own.widened(backend) for own in self.factors]


# `(call, chunk, *static) -> nest of arrays`, compiled along with the backward pass in a prepared call.
Reduce = Callable[..., Any]


class _Plan(NamedTuple):
    wanted: Wanted
    split: Split
    jacobian: str  # The mode of the outputs' Jacobian, or empty for the loss's gradient.
    frugal: bool  # Whether whole gradients are held to `FULL_GRADIENT_BUDGET`.


class _Regroup(Exception):
    def __init__(self, samples: int) -> None:
        self.samples = samples


class Samples:
    """After `map` has run to its end, `method`, `reached`, `shapes` and `seen` tell of the whole batch."""

    def __init__(
        self, call: Call, wanted: Wanted, method: str, chunk_size: int | None, *,
        frugal: bool = True, jacobian: str = "", first_index: int = 0,
    ) -> None:  # fmt: skip
        check_choice("method", method, ("auto", "factored", "vmap", "loop"))
        check_chunk_size(chunk_size)
        self.call, self.wanted, self.batch = call, wanted, Batch(call, first_index)
        self.size, self.variables = self.batch.size, call.point.variables(wanted)
        self._plan, self._asked = _Plan(wanted, self.batch.split, jacobian, frugal), method
        self.step, self.method = min(chunk_size or self.size, self.size), method
        shapes = tuple(call.backend.shape(call.point.leaves[i]) for i in self.batch.split.positions)
        self._cuts: list[int] = []  # Samples that must begin a chunk.
        self._key = (self._plan, method, chunk_size, shapes)
        if call.prepared:
            self.step, self.method = call.prepared.recall(self._key) or (self.step, method)
        elif method == "auto" and call.backend.prefers_loop(self.step):
            self.method = "loop"
        if self.batch.lists:
            call.prepared = None  # Each entry would be a trace of its own.
            self.step, self.method = (self.step, "loop") if method in ("auto", "loop") else (1, method)
        self.method = "factored" if self.method == "auto" else self.method

    def map(self, reduce: Reduce, *static: Hashable) -> Iterator[Any]:
        """`reduce` of each chunk, in order. An empty batch has none."""
        call, seen, start = self.call, [], 0
        self.reached = [not self.size] * len(self.variables)
        if not self.size:
            _, self.shapes, first = _one_sample(call, self.batch.placeholder(), self._plan)
            seen.append(as_stacked(call.backend, first._replace(state={})))
        while start < self.size:
            outcome = (
                self._looped(start, reduce, static) if self.method == "loop" else self._tapped(start, reduce, static)
            )
            if outcome is None:
                continue
            count, (result, reached, self.shapes, own) = outcome
            self.reached = [before or now for before, now in zip(self.reached, reached, strict=True)]
            seen.append(own if not start else own._replace(state={}))
            if not start:
                call.check_labels(own)
            start += count
            yield result
        self.seen = merged(call.backend, seen, self.size)._replace(classes=None)
        if call.prepared:
            call.prepared.remember(self._key, (self.step, self.method))
        if not any(self.reached):
            forward = call.output_pass if self._plan.jacobian else call.loss_pass
            Function(call, forward, self.batch.rows(0, 1), self.wanted).require(self.reached)

    def _tapped(self, start: int, reduce: Reduce, static: tuple[Hashable, ...]) -> tuple[int, Any] | None:
        """`None` after choosing another way to try."""
        stop = min(start + self.step, self.size, *(cut for cut in self._cuts if cut > start))
        count, rules = stop - start, self.method == "factored"
        try:
            return count, self.call.staged(
                _tap, self.batch.rows(start, start + count), self._plan, rules, reduce, static
            )
        except _Regroup as regroup:
            self.step = regroup.samples
            return None
        except (BatchStatisticsError, TooLargeError):
            raise
        except Exception as error:
            # Padding makes a few samples differ, for one. If most do, a loop is faster.
            if isinstance(error, Diverged) and len(self._cuts) + len(error.cuts) <= max(4, self.size // 3):
                self._cuts += [start + cut for cut in error.cuts]
                return None
            log.debug("looping over the samples: %r", error, exc_info=True)
            failure = error
        if self._asked != "auto":
            _one_sample(self.call, self.batch.rows(start, start + 1), self._plan)  # Raises the model's own error.
            raise UnsupportedError(
                f"method={self._asked!r} must vectorise the model, but {self.call.backend.name} cannot "
                f"({type(failure).__name__}: {str(failure)[:300]}). Use method='auto' or 'loop'."
            ) from failure
        self.method = "loop"
        return None

    def _looped(self, start: int, reduce: Reduce, static: tuple[Hashable, ...]) -> tuple[int, Any]:
        call, backend, count = self.call, self.call.backend, min(self.step, self.size - start)
        if self._plan.frugal:
            count = max(1, min(count, FULL_GRADIENT_BUDGET // sum(arrays.size(backend, x) for x in self.variables)))
        columns: list[list[Array | None]] = [[] for _ in self.variables]
        seen = []
        for i in range(start, start + count):
            gradients, shapes, own = call.staged(_one_sample, self.batch.rows(i, i + 1), self._plan)
            if self._plan.jacobian and not i:
                _require_room(call, self.variables, shapes)
            seen.append(as_stacked(backend, own if i == start else own._replace(state={})))
            for column, gradient in zip(columns, gradients, strict=True):
                column.append(gradient)
        reached = [any(gradient is not None for gradient in column) for column in columns]
        chunk = Chunk(count, (_stacked(call, column) for column in columns), self.variables)
        return count, (reduce(call, chunk, *static), reached, shapes, joined(backend, seen))


def _stacked(call: Call, column: list[Array | None]) -> Dense | None:
    like = next((gradient for gradient in column if gradient is not None), None)
    if like is None:
        return None
    rows = [call.backend.xp.zeros_like(like) if gradient is None else gradient for gradient in column]
    column.clear()  # Frees the rows as each parameter is stacked.
    return Dense(arrays.joined(call.backend, rows))


def _one_sample(call: Call, point: Point, plan: _Plan) -> tuple[list[Array | None], list[tuple[int, ...]], Seen]:
    """The definition: each parameter's gradient as `(K, size)`, the outputs' shapes, and what the pass saw."""
    call.guard()
    backend = call.backend
    if not plan.jacobian:
        function = Function(call, call.loss_pass, point, plan.wanted)
        pullback = function.record()
        gradients = pullback.pull([backend.xp.ones_like(pullback.outputs[0])])
        flat = [None if g is None else backend.xp.reshape(g, (1, arrays.size(backend, g))) for g in gradients]
        return flat, [], function.seen(pullback.aux)
    blocks, shapes, seen = sweeps.jacobian_blocks(
        Function(call, call.output_pass, point, plan.wanted), plan.jacobian, None
    )
    rows: list[Array | None] = []
    for own, x in zip(zip(*blocks, strict=True), point.variables(plan.wanted), strict=True):
        filled = [
            arrays.zeros(backend, (math.prod(shape), arrays.size(backend, x)), x) if block is None else block
            for block, shape in zip(own, shapes, strict=True)
        ] if any(block is not None for block in own) else []  # fmt: skip
        rows.append(arrays.joined(backend, filled) if filled else None)
    return rows, shapes, seen


def _tap(call: Call, point: Point, plan: _Plan, rules: bool, reduce: Reduce, static: tuple[Hashable, ...]) -> Any:
    backend, packer = call.backend, nests.Packer(call.backend)
    variables, size = point.variables(plan.wanted), backend.shape(point.sample)[0]
    shapes: list[tuple[int, ...]] = []
    spent = 0

    def one_sample(row: Arrays, values: Arrays) -> tuple[Array, Arrays]:
        own = plan.split.sample(point, row).moved(plan.wanted, [], values)
        outputs, seen = call.output_pass(own) if plan.jacobian else call.loss_pass(own)
        if plan.jacobian:
            shapes[:] = map(backend.shape, outputs)
            if (rows := _require_room(call, variables, shapes)) * size > MAX_ROWS and size > 1:
                raise _Regroup(max(1, MAX_ROWS // rows))
            if rows > MAX_ROWS or not rows or any(arrays.is_complex(backend, x) for x in outputs):
                raise Defeated("the output is too large for one backward pass, empty or complex")
        flat = [backend.cast(backend.xp.reshape(x, (-1,)), backend.dtype(outputs[0])) for x in outputs]
        return arrays.joined(backend, flat), packer.pack(seen)

    def afford(position: int) -> None:
        nonlocal spent
        spent += arrays.size(backend, variables[position])
        if plan.frugal and size > 1 and spent * size > FULL_GRADIENT_BUDGET:
            raise _Regroup(max(1, min(size // 2, FULL_GRADIENT_BUDGET // spent)))

    batch = plan.split.stacked(backend, point)
    taps, _, aux = backend.tap(one_sample, batch, variables, rules=rules, graph=call.graph, afford=afford)
    reached = [bool(own) for own in taps]
    # Each parameter's taps are let go as soon as they are used.
    factors = (factorise(backend, taps.pop(0), variable) for variable in variables)
    return (
        reduce(call, Chunk(size, factors, variables), *static),
        reached,
        shapes,
        first_state(backend, packer.unpack(aux)),
    )


def _require_room(call: Call, variables: Arrays, shapes: list[tuple[int, ...]]) -> int:
    """Refuse a per-sample Jacobian that cannot fit. Returns the number of one sample's outputs."""
    rows = sum(map(math.prod, shapes))
    sweeps.require_room(call.backend, rows * Batch(call).size, variables)
    return rows
