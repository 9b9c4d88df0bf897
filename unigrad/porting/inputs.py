"""Inputs for the two models: one's moved into the other's layout, or made up to see the order of execution."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from unigrad import nests, registry
from unigrad.arguments.models import Models, holder
from unigrad.diagnosis.inspectors import describer_of
from unigrad.diagnosis.recording import to_host
from unigrad.porting import form
from unigrad.porting.side import ARRAY, Side, descriptions

_BATCH = 2
_IMAGE_SIZES = (8, 32, 28, 16, 12, 10, 6, 4, 64, 224)


def framework_of(nest: Any) -> str | None:
    """That of the first array or model in it."""
    leaves = nests.flatten(nest, None, lambda value: bool(registry.owner(value)))[0]
    return next(filter(None, map(registry.owner, leaves)), None)


def on_host(nest: Any) -> Any:
    """With NumPy arrays, which both models take."""
    if not (name := framework_of(nest)):
        return nest
    backend = registry.get(name)
    return nests.map_arrays(backend, lambda arrays: [to_host(backend, array) for array in arrays], nest)


def layouts(inputs: Any, a: Side, b: Models) -> list[Any]:
    """The inputs of `a` as `b` may want them, the likeliest first: images with their channels where `b` has them."""
    first = next((layer for layer in a.layers if layer.channel_axis is not None), None)
    leaves, structure = nests.flatten(inputs, None)
    if first is None:
        return [inputs]
    rank, channels = len(first.shape) - 2, first.channels[0]
    theirs = [layer.channel_axis for own in descriptions(b).values() for layer in own if layer.channel_axis]
    wanted = -1 if not theirs or theirs[0] == -1 else -rank - 1  # Layers that only show in a run are Flax's.
    other = -rank - 1 if wanted == -1 else -1

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray) or leaf.ndim not in (rank + 1, rank + 2) or leaf.shape[other] != channels:
            return leaf
        if leaf.shape[wanted] == channels and first.channel_axis == wanted:
            return leaf
        return np.ascontiguousarray(np.moveaxis(leaf, other, wanted))

    changed = list(map(moved, leaves))
    same = all(new is old for new, old in zip(changed, leaves, strict=True))
    return [inputs] if same else [structure.unflatten(changed), inputs]


def guesses(sides: Sequence[Side]) -> Iterator[np.ndarray]:
    """Small inputs that a model with these layers may take."""
    random, seen = np.random.default_rng(0), set()
    for shape, integer in _shapes(sides):
        if (shape, integer) not in seen:
            seen.add((shape, integer))
            yield random.integers(0, 2, shape) if integer else random.standard_normal(shape, np.float32)


def _shapes(sides: Sequence[Side]) -> Iterator[tuple[tuple[int, ...], bool]]:
    layers = [layer for side in sides for layer in side.layers]
    kinds = {layer.kind for layer in layers}
    for side in sides:
        model = holder(side.models.model)
        if declared := describer_of(side.models.backend, model).input_shape(model):
            shape = (_BATCH, *(size or _IMAGE_SIZES[0] for size in declared[1:]))
            if len(shape) > 2 and any(layer.channel_axis for layer in layers):
                yield from [(shape, False), ((_BATCH, shape[-1], *shape[1:-1]), False)]
            yield from ((shape, integer) for integer in (True, False) if not integer or "embedding" in kinds)

    # A table of positions may fix the length of a sequence.
    tables = [layer for layer in layers if layer.kind == "embedding"]
    for side in sides:
        known = set().union(*(layer.slots for layer in side.layers))
        tables += [side.array(slot) for slot in side.floating_slots() if slot not in known]
    sizes = [table.shape[0] for table in tables if len(table.shape) == 2 and table.shape[0] <= 512]
    lengths = list(dict.fromkeys([3, *sizes]))[:4]
    if "embedding" in kinds:
        yield from (((_BATCH, length), True) for length in lengths)
        yield (_BATCH,), True
    if convolutions := [layer for layer in layers if layer.kind == "convolution"]:
        first = min(convolutions, key=lambda layer: layer.channels[0])
        rank = len(first.shape) - 2
        cheap = not sides[0].models.backend.immutable  # JAX compiles each operation for each new shape.
        for size in (*_IMAGE_SIZES[: None if rank < 3 else -2], *range(1, 64 if cheap and rank < 3 else 1)):
            yield _images(first, size), False
    readers = [layer for layer in layers if layer.kind not in ("embedding", "convolution", ARRAY)]
    sequential = bool(kinds & {*form.RECURRENT, "layer norm"}) or any(layer.part for layer in layers)
    for width in list(dict.fromkeys(layer.shape[0] for layer in readers))[:6]:
        shapes = [(_BATCH, length, width) for length in lengths]
        yield from (
            (shape, False) for shape in ([*shapes, (_BATCH, width)] if sequential else [(_BATCH, width), *shapes])
        )
    yield from ((_images(layer, 4), False) for layer in layers if layer.kind == "transposed convolution")


def _images(convolution: form.Layer, size: int) -> tuple[int, ...]:
    space, channels = (size,) * (len(convolution.shape) - 2), convolution.channels[0]
    return (_BATCH, *space, channels) if convolution.channel_axis == -1 else (_BATCH, channels, *space)
