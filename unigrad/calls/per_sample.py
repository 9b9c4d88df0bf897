"""`per_sample_grad`, `per_sample_norm` and `clipped_grad`."""

import math
import numbers
from typing import Any, Unpack

import numpy as np

from unigrad import arrays, host, memory
from unigrad.arguments.selection import select_params
from unigrad.call import Call
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Array, Arrays, Backend, Gradients
from unigrad.errors import ArgumentError, NotFiniteError
from unigrad.samples import clipping, norms
from unigrad.samples.factors import Factored
from unigrad.samples.methods import Chunk, Samples


@public
def per_sample_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    chunk_size: int | None = None,
    method: str = "auto",
    **options: Unpack[Options],
) -> Any:
    """A `Grads` of `(B, *shape)`, whose row `i` is `param_grad` on `inputs[i:i+1], targets[i:i+1]`.

    `chunk_size` bounds the samples in one pass. `method` is "factored", "vmap", "loop" or "auto".
    """
    with Call(model, inputs, targets, loss=loss, **options) as call:
        backend, wanted = call.backend, select_params(call.models, params)
        samples = Samples(call, wanted, method, chunk_size, frugal=False)
        memory.require(
            samples.size * sum(arrays.nbytes(backend, x) for x in samples.variables),
            backend.capacity(samples.variables[0]),
            "Select fewer with params=, pass fewer samples, or use per_sample_norm, clipped_grad, grad_gram "
            "or projected_grad, which never form it.",
        )
        result = call.deliver(call.filled(wanted, whole_gradients(samples), (samples.size,)))
        return call.finish(call.grads(wanted, result, samples.reached, 1, samples.method), samples.seen)


@public
def per_sample_norm(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    params: Any = None,
    chunk_size: int | None = None,
    method: str = "auto",
    per_param: bool = False,
    **options: Unpack[Options],
) -> Any:
    """The `(B,)` L2 norms of `per_sample_grad`'s rows, without forming them; with `per_param`, a `Grads` of them."""
    with Call(model, inputs, targets, loss=loss, **options) as call:
        samples = Samples(call, select_params(call.models, params), method, chunk_size)
        chunks = list(samples.map(_norms, bool(per_param)))
        if not chunks:
            chunks = [[no_norms(call, 0, samples.variables)] * (len(samples.variables) if per_param else 1)]
        found = call.deliver([arrays.joined(call.backend, list(own)) for own in zip(*chunks, strict=True)])
        result = call.grads(samples.wanted, found, samples.reached, 1, samples.method) if per_param else found[0]
        return call.finish(result, samples.seen)


@public
def clipped_grad(
    model: Any,
    inputs: Any,
    targets: Any = None,
    *,
    max_norm: float,
    loss: Any = None,
    params: Any = None,
    chunk_size: int | None = None,
    method: str = "auto",
    **options: Unpack[Options],
) -> Any:
    """A `Grads`: the sum over samples of `g * min(1, max_norm / norm(g))`, with the norms as `.sample_norms`.

    No sample adds more than `max_norm` times 1.001. For half-precision parameters the sum is float32.
    """
    if isinstance(max_norm, bool) or not isinstance(max_norm, numbers.Real) or not 0 < float(max_norm) <= math.inf:
        raise ArgumentError(f"max_norm must be a positive number, got {max_norm!r}.")
    with Call(model, inputs, targets, loss=loss, **options) as call:
        backend, wanted = call.backend, select_params(call.models, params)
        samples = Samples(call, wanted, method, chunk_size)
        _check_max_norm(backend, max_norm, samples.variables)
        totals: Gradients = [None] * len(samples.variables)
        pieces = []
        for sums, own in samples.map(_clip, float(max_norm)):
            totals = [a if b is None else b if a is None else a + b for a, b in zip(totals, sums, strict=True)]
            pieces.append(own)
        sample_norms = arrays.joined(backend, pieces) if pieces else no_norms(call, 0, samples.variables)
        call.verify(_require_finite, sample_norms)
        # Rounded to half precision, a sum would no longer keep the bound.
        totals = [
            arrays.widened(backend, backend.xp.zeros_like(x)) if total is None else total
            for total, x in zip(totals, samples.variables, strict=True)
        ]
        *result, sample_norms = call.deliver([*call.filled(wanted, totals), sample_norms])
        return call.finish(call.grads(wanted, result, samples.reached, 0, samples.method, sample_norms), samples.seen)


def whole_gradients(samples: Samples) -> Gradients:
    """Each parameter's `(B * K, *shape)` gradients, or `None` if no sample reaches it."""
    backend = samples.call.backend
    chunks = list(samples.map(_form_small))
    outputs = sum(map(math.prod, samples.shapes)) if samples.shapes else 1

    def formed(piece: Any, size: int, variable: Array) -> Array:
        shape = (size * outputs, *backend.shape(variable))
        if piece is None:
            return arrays.zeros(backend, shape, variable)
        return backend.xp.reshape(piece.full(backend), shape) if isinstance(piece, Factored) else piece

    gradients: Gradients = []
    for variable, reached in zip(samples.variables, samples.reached, strict=True):
        pieces = [(own.pop(0), size) for size, own in chunks]
        if len(pieces) > 1 and (whole := Factored.joined(backend, [piece for piece, _ in pieces])):
            pieces = [(whole, samples.size)]  # Spares a second copy of a huge result.
        whole_rows = [formed(piece, size, variable) for piece, size in pieces] if reached else []
        gradients.append(arrays.joined(backend, whole_rows) if whole_rows else None)
    return gradients


def no_norms(call: Call, size: int, variables: Arrays) -> Array:
    """`(size,)` zeros, in the dtype of the variables' norms."""
    double = any(call.backend.dtype(x) in ("float64", "complex128") for x in variables)
    xp = call.backend.xp
    return xp.zeros((size,), dtype=xp.float64 if double else xp.float32, device=call.backend.device(variables[0]))


def _form_small(call: Call, chunk: Chunk) -> tuple[int, list[Any]]:
    """A huge result is left as factors, to be formed outside the compiled function in a `host.buffer`."""
    backend, formed = call.backend, []
    for factors, variable in zip(chunk.factors, chunk.variables, strict=True):
        huge = isinstance(factors, Factored) and factors.samples * arrays.nbytes(backend, variable) >= host.HUGE
        if factors is None or (huge and backend.fills_host_buffers):
            formed.append(factors)
        else:
            matrix = factors.full(backend)
            formed.append(backend.xp.reshape(matrix, (backend.shape(matrix)[0], *backend.shape(variable))))
    return chunk.size, formed


def _norms(call: Call, chunk: Chunk, per_param: bool) -> Arrays:
    factors = chunk.widened(call.backend)
    groups = [[own] for own in factors] if per_param else [factors]
    reached = [[own for own in group if own] for group in groups]
    found = iter(call.settled(norms.of_groups(call.backend, list(filter(None, reached)))) if any(reached) else ())
    return [next(found) if group else no_norms(call, chunk.size, chunk.variables) for group in reached]


def _clip(call: Call, chunk: Chunk, max_norm: float) -> tuple[Gradients, Array]:
    backend, factors = call.backend, chunk.widened(call.backend)
    if not any(factors):
        return [None] * len(factors), no_norms(call, chunk.size, chunk.variables)
    shapes = [backend.shape(x) for x, own in zip(chunk.variables, factors, strict=True) if own]
    found = iter(call.settled(clipping.clipped_sums(backend, list(filter(None, factors)), shapes, max_norm)))
    return [next(found) if own else None for own in factors], next(found)


def _check_max_norm(backend: Backend, max_norm: float, variables: Arrays) -> None:
    double = all(backend.dtype(x) in ("float64", "complex128") for x in variables)
    limits = np.finfo(np.float64 if double else np.float32)
    if max_norm < float(limits.tiny):
        raise ArgumentError(
            f"max_norm must be at least {limits.tiny:.2g} for gradients of {limits.dtype}, got {max_norm!r}: "
            "below that, rounding would break the bound. Scale the loss up, and max_norm with it."
        )


def _require_finite(backend: Backend, sample_norms: Array) -> None:
    values = backend.to_numpy(sample_norms)
    if not np.isfinite(values).all():
        first = np.flatnonzero(~np.isfinite(values))[0]
        raise NotFiniteError(
            f"Clipping needs finite gradients, but that of sample {first} has the norm {values[first]}. "
            "Fix or drop that sample; per_sample_norm shows all such."
        )
