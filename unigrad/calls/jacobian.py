"""`jacobian`: of the whole batch or of each sample, with respect to inputs or parameters."""

import math
from collections.abc import Iterable
from typing import Any, Unpack

from unigrad import arrays, nests, sweeps
from unigrad.arguments.selection import Wanted, select
from unigrad.call import Call, Seen
from unigrad.calls.per_sample import whole_gradients
from unigrad.calls.public import Options, public
from unigrad.contract.backend import Array, Arrays
from unigrad.derivatives import Function
from unigrad.errors import BatchStatisticsError, TooLargeError, check_choice, log
from unigrad.point import Point
from unigrad.samples import batch as batches
from unigrad.samples.batch import Batch, Split
from unigrad.samples.methods import Samples
from unigrad.sweeps import Blocks


@public
def jacobian(
    model: Any,
    inputs: Any,
    *,
    wrt: Any = None,
    params: Any = None,
    batched: bool = False,
    mode: str = "auto",
    chunk_size: int | None = None,
    output: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """The Jacobian, `(*output, *input)`, nested as the outputs and then the inputs are.

    `batched` gives one block for each sample, `(B, *output[1:], *input[1:])`. With `params` it is taken with
    respect to those parameters, as a `Grads`. `chunk_size` bounds the rows or columns in one pass, or with
    `batched` the samples.
    """
    check_choice("mode", mode, ("auto", "reverse", "forward"))
    batches.check_chunk_size(chunk_size)
    with Call(model, inputs, output=output, **options) as call:
        backend, wanted = call.backend, select(call.data, call.models, wrt, params)
        own_shapes = [backend.shape(x) for x in call.point.take(wanted)]
        lead: tuple[int, ...] = ()
        method = None
        if not batched:
            blocks, shapes, seen = call.staged(_whole, call.point, wanted, mode, chunk_size)
        else:
            batch = Batch(call)
            if wanted.slots:
                (blocks, shapes, seen), method = _for_parameters(call, wanted, mode, chunk_size)
            else:
                blocks, shapes, seen = _for_inputs(call, batch, wanted, mode, chunk_size)
                own_shapes = _sample_shapes(call, call.point, wanted, batch.split)
            lead, shapes = (batch.size,), list(map(batches.without_batch_axis, shapes))

        results = []
        for row, shape in zip(blocks, shapes, strict=True):
            full = [
                arrays.zeros(backend, lead + shape + own, x) if block is None else block
                for block, own, x in zip(row, own_shapes, call.point.take(wanted), strict=True)
            ]
            full = call.deliver(call.filled(wanted, full))
            reached = [block is not None or 0 in lead + shape for block in row]
            results.append(
                call.grads(wanted, full, reached, len(lead + shape), method) if wanted.slots else wanted.nest(full)
            )
        return call.finish(seen.layout.nest(results), seen)


def _whole(call: Call, point: Point, wanted: Wanted, mode: str, chunk_size: int | None) -> Blocks:
    function = Function(call, call.output_pass, point, wanted)
    result = sweeps.jacobian_blocks(function, mode, chunk_size)
    _require_reached(function, result)
    return _unflattened(call, result, (), map(call.backend.shape, point.take(wanted)))


def _unflattened(call: Call, flat: Blocks, lead: tuple[int, ...], input_shapes: Iterable[tuple[int, ...]]) -> Blocks:
    """Done within the compiled function, this leaves a prepared call nothing to do afterwards."""
    input_shapes = list(input_shapes)
    output_shapes = map(batches.without_batch_axis, flat.shapes) if lead else flat.shapes
    blocks = [
        [
            None if block is None else arrays.reshaped(call.backend, block, lead + shape + own)
            for block, own in zip(row, input_shapes, strict=True)
        ]
        for row, shape in zip(flat.blocks, output_shapes, strict=True)
    ]
    return flat._replace(blocks=blocks)


def _sample_shapes(call: Call, point: Point, wanted: Wanted, split: Split) -> list[tuple[int, ...]]:
    """The wanted inputs' shapes without their batch axes."""
    axes = dict(zip(*split, strict=True))
    shapes = {i: call.backend.shape(point.leaves[i]) for i in wanted.leaves}
    return [tuple(size for axis, size in enumerate(shape) if axis != axes.get(i)) for i, shape in shapes.items()]


def _require_reached(function: Function, result: Blocks) -> None:
    if sum(map(math.prod, result.shapes)):
        function.require([any(block is not None for block in own) for own in zip(*result.blocks, strict=True)])


def _for_parameters(call: Call, wanted: Wanted, mode: str, chunk_size: int | None) -> tuple[Blocks, str]:
    samples = Samples(call, wanted, "loop" if mode == "forward" else "auto", chunk_size, frugal=False, jacobian=mode)
    matrices, xp = whole_gradients(samples), call.backend.xp
    sizes = list(map(math.prod, samples.shapes))
    blocks = [matrices]
    if len(sizes) != 1:
        stacked = [None if rows is None else xp.reshape(rows, (samples.size, sum(sizes), -1)) for rows in matrices]
        blocks = [
            [None if rows is None else rows[:, sum(sizes[:j]) : sum(sizes[: j + 1])] for rows in stacked]
            for j in range(len(sizes))
        ]
    flat = Blocks(blocks, samples.shapes, samples.seen)
    return _unflattened(call, flat, (samples.size,), map(call.backend.shape, samples.variables)), samples.method


def _for_inputs(call: Call, batch: Batch, wanted: Wanted, mode: str, chunk_size: int | None) -> Blocks:
    backend, step = call.backend, chunk_size or batch.size
    if not batch.size:
        blocks, shapes, seen = call.staged(_one_sample, batch.placeholder(), wanted, batch.split, mode)
        seen = batches.merged(backend, [seen._replace(state={})], 0)
        return Blocks([[None] * len(row) for row in blocks], shapes, seen)
    key = (_vectorised, wanted, mode)
    looping = call.prepared.recall(key) if call.prepared else backend.prefers_loop(min(step, batch.size))
    could_vectorise = not call.prepared
    chunks: list[tuple[int, Blocks]] = []
    start = 0
    while start < batch.size:
        count = 1 if looping else min(step, batch.size - start)
        point = batch.rows(start, start + count)
        if looping:
            own = call.staged(_one_sample, point, wanted, batch.split, mode)
        else:
            try:
                own = call.staged(_vectorised, point, wanted, batch.split, mode)
            except (BatchStatisticsError, TooLargeError):
                raise
            except Exception as error:  # An error of the model's own comes again in the loop.
                log.debug("looping over the samples: %r", error, exc_info=True)
                looping, could_vectorise = True, False
                continue
        if not start:
            rows = sum(map(math.prod, own.shapes))
            sweeps.require_room(backend, rows * batch.size, batch.rows(0, 1).primals(wanted))
            if could_vectorise and looping:  # Only now is it known how many passes a sample takes.
                passes = min(rows, sum(map(math.prod, _sample_shapes(call, point, wanted, batch.split))))
                looping = backend.prefers_loop(min(step, batch.size - 1) * (1 + passes) // 2)
        chunks.append((count, own))
        start += count
    if call.prepared:
        call.prepared.remember(key, looping)

    first = chunks[0][1]
    blocks = [
        [_joined(call, [(count, own.blocks[j][i]) for count, own in chunks]) for i in range(len(row))]
        for j, row in enumerate(first.blocks)
    ]
    result = Blocks(blocks, first.shapes, batches.merged(backend, [own.seen for _, own in chunks], batch.size))
    if any(block is None for row in blocks for block in row):
        _require_reached(Function(call, call.output_pass, batch.rows(0, 1), wanted), result)
    return result


def _joined(call: Call, pieces: list[tuple[int, Array | None]]) -> Array | None:
    backend = call.backend
    like = next((piece for _, piece in pieces if piece is not None), None)
    if like is None:
        return None
    shape = backend.shape(like)[1:]
    return arrays.joined(backend, [arrays.zeros(backend, (n, *shape), like) if x is None else x for n, x in pieces])


def _one_sample(call: Call, point: Point, wanted: Wanted, split: Split, mode: str) -> Blocks:
    flat = sweeps.jacobian_blocks(Function(call, call.output_pass, point, wanted), mode, None)
    flat = flat._replace(seen=batches.as_stacked(call.backend, flat.seen))
    return _unflattened(call, flat, (1,), _sample_shapes(call, point, wanted, split))


def _vectorised(call: Call, point: Point, wanted: Wanted, split: Split, mode: str) -> Blocks:
    """As samples cannot interact, one basis vector serves all of them in the same pass."""
    backend, size = call.backend, call.backend.shape(point.sample)[0]
    own_shapes = _sample_shapes(call, point, wanted, split)
    # An input that the samples share gets a copy for each, to tell their gradients apart.
    shared = [i for i in wanted.leaves if i not in split.positions]
    shapes = [backend.shape(point.leaves[i]) for i in shared]
    copies = [
        backend.xp.broadcast_to(backend.xp.reshape(point.leaves[i], (1, *shape)), (size, *shape))
        for i, shape in zip(shared, shapes, strict=True)
    ]
    *stacked, indices = split.stacked(backend, point)
    split = split._replace(positions=(*split.positions, *shared))
    point = point._replace(leaves=nests.replaced(point.leaves, split.positions, [*stacked, *copies]))

    def forward(point: Point) -> tuple[Arrays, Seen]:
        packer = nests.Packer(backend)
        mapped = backend.vmap(
            lambda row: packer.pack(call.output_pass(split.sample(point, row))),
            [*(point.leaves[i] for i in split.positions), indices],
        )
        outputs, seen = packer.unpack(mapped)
        return outputs, batches.first_state(backend, seen)

    blocks, shapes, seen = sweeps.jacobian_blocks(Function(call, forward, point, wanted), mode, None, (size,))
    return _unflattened(call, Blocks(blocks, [shape[1:] for shape in shapes], seen), (size,), own_shapes)
