"""Whole Jacobians, from pushing or pulling every vector of a basis."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from unigrad import arrays, memory
from unigrad.call import Seen
from unigrad.contract.backend import Array, Arrays, Backend, Gradients, Pullback
from unigrad.derivatives import Function, Pushforward
from unigrad.errors import UnigradError, UnsupportedError, log

# A chunk's basis vectors and results hold about this many numbers. Its activations, unknown here, scale with it.
_CHUNK_ELEMENTS = 1 << 22
_MAX_CHUNK = 1024

Linear = Callable[[Gradients], Gradients]


class Blocks(NamedTuple):
    """`blocks[j][i]` is `(*lead, size of output j, size of input i)`, or `None` where there is no path."""

    blocks: list[Gradients]
    shapes: list[tuple[int, ...]]  # The outputs'.
    seen: Seen


def sweep(
    backend: Backend, one: Linear, many: Linear, sources: Arrays, lead: tuple[int, ...], chunk: int
) -> Iterator[tuple[int, Gradients]]:
    """Apply a linear map to each basis vector of each source; the samples in `lead` all get the same one.

    Yields a source's position with a chunk of results, which have the basis vectors on their first axis.
    """
    xp, vectorised = backend.xp, True
    for position, source in enumerate(sources):
        shape = backend.shape(source)
        size = math.prod(shape[len(lead) :])
        step = math.ceil(size / math.ceil(size / chunk)) if size else 1  # Equal chunks.

        def placed(vector: Array, position: int = position) -> Gradients:
            return [vector if i == position else None for i in range(len(sources))]

        for start in range(0, size, step):
            count = min(step, size - start)
            basis = xp.eye(count, size, k=start, dtype=source.dtype, device=backend.device(source))
            basis = xp.reshape(basis, (count, *(1 for _ in lead), *shape[len(lead) :]))
            basis = xp.broadcast_to(basis, (count, *shape)) if lead else basis
            results = None
            if vectorised and count > 1:
                try:
                    results = many(placed(basis))
                except Exception as error:
                    log.debug("looping over a Jacobian's rows: %r", error)
                    vectorised = False
            if results is None:
                rows = [one(placed(basis[i])) for i in range(count)]
                results = [None if own[0] is None else xp.stack(list(own)) for own in zip(*rows, strict=True)]
            yield position, results


def automatic_chunk(backend: Backend, outputs: Arrays, inputs: Arrays) -> int:
    elements = sum(arrays.size(backend, array) for array in (*outputs, *inputs))
    return max(1, min(_MAX_CHUNK, _CHUNK_ELEMENTS // max(elements, 1)))


def require_room(backend: Backend, rows: int, inputs: Arrays, samples: int = 1) -> None:
    """Refuse a Jacobian of `rows` rows that cannot fit. `inputs` may hold `samples` samples, each with its block."""
    size = rows * sum(arrays.nbytes(backend, x) for x in inputs) // samples
    ways_out = "Take fewer inputs or parameters, use batched=True, or use jvp or cotangent= for a product with it."
    memory.require(size, backend.capacity(inputs[0]), ways_out)


def jacobian_blocks(function: Function, mode: str, chunk: int | None, lead: tuple[int, ...] = ()) -> Blocks:
    backend, inputs = function.backend, function.primals + function.variables
    pullback, failure = None, None
    try:
        pullback = function.record()
    except UnigradError:
        raise
    except Exception as error:  # JAX cannot reverse a while loop. An error of the model's own comes again.
        if mode == "reverse":
            raise
        failure = error
    outputs = pullback.outputs if pullback else []
    rows, columns = (sum(arrays.size(backend, x) for x in side) for side in (outputs, inputs))
    require_room(backend, rows, inputs, max(math.prod(lead), 1))
    chunk = chunk or automatic_chunk(backend, outputs, inputs)
    # A complex Jacobian is defined by its rows.
    real = not any(arrays.is_complex(backend, x) for x in (*outputs, *inputs))
    if mode == "forward" and not real:
        raise UnsupportedError("mode='forward' needs real arrays, got complex ones. Use mode='reverse'.")

    ways = [mode] if mode != "auto" else ["forward", "reverse"] if columns < rows else ["reverse", "forward"]
    for way in ways:
        try:
            if way == "reverse" and pullback:
                return _reverse(function, pullback, chunk, lead)
            if way == "forward" and real and columns:
                return _forward(function, chunk, lead)
        except Exception as error:
            log.debug("%s mode failed: %r", way, error)
            failure = error if way == "reverse" else failure or error
    if mode == "forward" and pullback:
        cause = backend.translate(failure) or failure if failure else "the input is empty"
        raise UnsupportedError(
            f"{backend.name} cannot run this model in forward mode ({cause}). Use mode='auto'."
        ) from failure
    assert failure is not None
    raise failure


def _reverse(function: Function, pullback: Pullback, chunk: int, lead: tuple[int, ...]) -> Blocks:
    backend, inputs = function.backend, function.primals + function.variables
    chunks = sweep(backend, pullback.pull, pullback.pull_many, pullback.outputs, lead, chunk)
    blocks = _collected(backend, chunks, len(pullback.outputs), len(inputs), lead, (1, 0, 2))
    return Blocks(blocks, [backend.shape(x) for x in pullback.outputs], function.seen(pullback.aux))


def _forward(function: Function, chunk: int, lead: tuple[int, ...]) -> Blocks:
    backend, inputs, forward = function.backend, function.primals + function.variables, Pushforward(function)
    chunks = list(sweep(backend, forward.push, forward.push_many, inputs, lead, chunk))
    columns = _collected(backend, iter(chunks), len(inputs), len(forward.outputs), lead, (1, 2, 0))
    blocks = [
        [None if block is None else backend.cast(block, backend.dtype(x)) for block, x in zip(row, inputs, strict=True)]
        for row in zip(*columns, strict=True)
    ]
    return Blocks(blocks, [backend.shape(x) for x in forward.outputs], function.seen(forward.aux))


def _collected(
    backend: Backend, chunks: Iterator[tuple[int, Gradients]], sources: int, targets: int,
    lead: tuple[int, ...], order: tuple[int, ...],
) -> list[Gradients]:  # fmt: skip
    pieces: list[list[Arrays]] = [[[] for _ in range(targets)] for _ in range(sources)]
    for source, results in chunks:
        for own, result in zip(pieces[source], results, strict=True):
            if result is not None:
                count, *shape = backend.shape(result)
                flat = arrays.reshaped(backend, result, (count, math.prod(lead), math.prod(shape[len(lead) :])))
                flat = arrays.swapped(backend, flat, order)
                own.append(arrays.reshaped(backend, flat, (*lead, *backend.shape(flat)[1:])))
    axis = order.index(0) - (not lead)
    return [[arrays.joined(backend, own, axis) if own else None for own in row] for row in pieces]
