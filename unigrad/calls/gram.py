"""`grad_gram`: inner products between per-sample gradients."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, Unpack

import numpy as np

from unigrad import arrays, memory
from unigrad.arguments.selection import select_params
from unigrad.call import Call
from unigrad.calls.per_sample import no_norms
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Array, Arrays
from unigrad.errors import ArgumentTypeError
from unigrad.samples.factors import Factors
from unigrad.samples.gram import gram
from unigrad.samples.methods import FULL_GRADIENT_BUDGET, Chunk, Samples

_Held = tuple[int, list[Factors | None]]


@public
def grad_gram(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    other: tuple[Any, Any] | None = None,
    chunk_size: int | None = None,
    method: str = "auto",
    **options: Unpack[Options],
) -> Any:
    """The `(B, B')` inner products of `per_sample_grad`'s rows with each other, or with those of `other`.

    `other` is a second batch, `(inputs, targets)`.
    """
    if other is not None and not (isinstance(other, tuple | list) and len(other) == 2):
        raise ArgumentTypeError(
            f"other must be a pair (inputs, targets), got a value of type {type(other).__name__}. "
            "Without targets, write (inputs, None)."
        )
    with Call(model, inputs, targets, loss=loss, **options) as call:
        wanted = select_params(call.models, params)
        left = right = Samples(call, wanted, method, chunk_size)
        if other is not None:
            right = Samples(call.on(*other), wanted, method, chunk_size, first_index=left.size)
        shape = (left.size, right.size)
        memory.require(4 * left.size * right.size, call.backend.capacity(left.variables[0]), "Pass fewer samples.")
        result = _gram(call, left, right)
        if result is None:
            result = arrays.zeros(call.backend, shape, no_norms(call, 1, left.variables))
        return call.finish(call.deliver([result])[0], left.seen)


def _gram(call: Call, left: Samples, right: Samples) -> Array | None:
    if left is right and left.step == left.size:
        attempt = left.map(_gram_if_whole, left.size)
        if (whole := next(attempt, None)) is not None:
            next(attempt, None)
            return whole
    columns = _revisitable(call, right)
    rows = []
    for own in columns() if left is right else left.map(_hold):
        if blocks := [_block(call, own, theirs, left.variables) for theirs in columns()]:
            rows.append(arrays.joined(call.backend, blocks, axis=1))
    return arrays.joined(call.backend, rows) if rows else None


def _hold(call: Call, chunk: Chunk) -> _Held:
    return chunk.size, chunk.widened(call.backend)


def _gram_if_whole(call: Call, chunk: Chunk, size: int) -> Array | None:
    """With one chunk, the products can be compiled along with the pass."""
    if chunk.size < size:
        return None
    held = _hold(call, chunk)
    return _block(call, held, held, chunk.variables)


def _block(call: Call, left: _Held, right: _Held, variables: Arrays) -> Array:
    if pairs := [(a, b) for a, b in zip(left[1], right[1], strict=True) if a and b]:
        return call.settled(gram(call.backend, pairs))[0]
    return arrays.zeros(call.backend, (left[0], right[0]), no_norms(call, 1, variables))


def _revisitable(call: Call, samples: Samples) -> Callable[[], Iterable[_Held]]:
    """The chunks, kept if they are small, and otherwise computed again on each visit.

    A random model's are kept in any case, so that all products come from one draw.
    """
    held, elements, can_repeat = [], 0, None
    for chunk in samples.map(_hold):
        held.append(chunk)
        elements += sum(factors.elements(call.backend) for factors in chunk[1] if factors)
        if elements > 2 * FULL_GRADIENT_BUDGET and can_repeat is None and sum(c[0] for c in held) < samples.size:
            can_repeat = _repeats(call, held[0], next(copy.copy(samples).map(_hold)), samples.variables)
            if can_repeat:
                return lambda: samples.map(_hold)
    return lambda: held


def _repeats(call: Call, first: _Held, again: _Held, variables: Arrays) -> bool:
    if first[0] != again[0]:
        return False
    own, crossed = _block(call, first, first, variables), _block(call, first, again, variables)
    to_numpy = call.backend.to_numpy
    return call.backend.is_concrete(own) and np.allclose(
        to_numpy(crossed).diagonal(), to_numpy(own).diagonal(), 1e-5, 0
    )
