"""A call's data, seen as samples."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from unigrad import arrays, nests
from unigrad.arguments.inputs import is_plain
from unigrad.call import Call, Seen
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.errors import ArgumentError, ArgumentTypeError
from unigrad.point import Point


class Split(NamedTuple):
    """The leaves that are split into samples, and each one's axis. It is hashable."""

    positions: tuple[int, ...]
    axes: tuple[int, ...]

    def stacked(self, backend: Backend, point: Point) -> Arrays:
        """Each split array as `(B, *its shape for a batch of one)`, and last the samples' indices."""
        stacked = []
        for position, axis in zip(self.positions, self.axes, strict=True):
            array = point.leaves[position]
            shape = backend.shape(array)
            array = arrays.swapped(backend, array, (axis, *(i for i in range(len(shape)) if i != axis)))
            stacked.append(backend.xp.reshape(array, (shape[axis], *shape[:axis], 1, *shape[axis + 1 :])))
        return [*stacked, backend.xp.reshape(point.sample, (-1, 1))]

    def sample(self, point: Point, row: Arrays) -> Point:
        """The point of one row of `stacked`."""
        return Point(nests.replaced(point.leaves, self.positions, row[:-1]), point.arrays, row[-1])


class Batch:
    def __init__(self, call: Call, first_index: int = 0) -> None:
        self.backend, self.point, self._first_index = call.backend, call.point, first_index
        self._prepared = None if call.graph else call.prepared
        data, sizes, axes = call.data, {}, []
        self.lists: list[int] = []  # The leaves that are lists of targets. Only a pass on one sample can take its part.
        for i, (leaf, axis) in enumerate(zip(data.leaves[: data.vector.start], data.axes, strict=False)):
            if axis is None:
                continue
            if type(leaf) in (list, tuple):
                self.lists.append(i)
            if not self.backend.is_array(leaf):
                if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and len(leaf.shape):  # Sparse, ragged or text.
                    raise ArgumentTypeError(
                        f"Only dense arrays can be split into samples, got a {type(leaf).__name__} of {leaf.dtype}. "
                        "Convert it, or share it between the samples with ug.batch_axis(x, None)."
                    )
                continue
            shape = self.backend.shape(leaf)
            if not -len(shape) <= axis < len(shape):
                raise ArgumentError(
                    f"Every array is split into samples on axis {axis}, but one has the shape {shape}. "
                    "Name its axis with ug.batch_axis(x, axis), or share it with ug.batch_axis(x, None)."
                )
            sizes[i] = shape[axis]
            axes.append(axis % len(shape))
        if not sizes:
            raise ArgumentError("A per-sample call needs an array to split into samples, and the inputs have none.")
        if any(None in self.backend.shape(data.leaves[i]) for i in sizes):
            raise ArgumentError(
                "A per-sample call needs known shapes, but an axis is None. Give the batch a fixed size."
            )
        lengths = [*sizes.values(), *(len(data.leaves[i]) for i in self.lists)]
        if len(set(lengths)) > 1:
            raise ArgumentError(
                f"Inputs and targets must have one batch size, got {', '.join(map(str, lengths))}. "
                "Name another axis with ug.batch_axis(x, axis), or share an array with ug.batch_axis(x, None)."
            )
        self.split = Split(tuple(sizes), tuple(axes))
        self.size: int = lengths[0]
        if self.size > 1 and not all(map(self.backend.is_array, data.leaves[: data.inputs.stop])):
            _refuse_lists(data.given_inputs, self.size)

    def rows(self, start: int, stop: int) -> Point:
        """The samples from `start` to `stop`, with their indices."""
        leaves, stop = self.point.leaves, min(stop, self.size)
        like = leaves[self.split.positions[0]]
        if stop - start < self.size:
            own = [self.backend.part(leaves[i], axis, start, stop) for i, axis in zip(*self.split, strict=True)]
            own += [leaves[i][start:stop] for i in self.lists]
            leaves = nests.replaced(leaves, (*self.split.positions, *self.lists), own)
        first = self._first_index
        return Point(leaves, self.point.arrays, self._indices(first + start, first + stop, like))

    def _indices(self, start: int, stop: int, like: Array) -> Array:
        concrete = self.backend.is_concrete(like)
        cache = self._prepared if concrete and stop - start == self.size else None
        key = (start, stop, self.backend.device(like))
        indices = cache.recall(key) if cache else None
        if indices is None:
            numbers = np.arange(start, stop, dtype=np.int32)
            indices = self.backend.from_numpy(numbers, "int32", like if concrete else None)
            if cache:
                cache.remember(key, indices)
        return indices

    def placeholder(self) -> Point:
        """For an empty batch, one sample of zeros, which shows the shapes of the results."""
        backend, own = self.backend, []
        for i, axis in zip(*self.split, strict=True):
            shape = backend.shape(self.point.leaves[i])
            own.append(arrays.zeros(backend, (*shape[:axis], 1, *shape[axis + 1 :]), self.point.leaves[i]))
        index = backend.from_numpy(np.zeros(1, np.int32), "int32", own[0])
        return Point(nests.replaced(self.point.leaves, self.split.positions, own), self.point.arrays, index)


def _refuse_lists(inputs: Any, size: int) -> None:
    for leaf in nests.flatten(inputs, None, lambda part: type(part) is list and is_plain(part))[0]:
        if type(leaf) is list and len(leaf) == size:
            raise ArgumentError(
                f"Only arrays among the inputs are split into samples, but a list has {size} entries, one for each. "
                "Pass it as an array, or share it between the samples with ug.batch_axis(x, None)."
            )


def check_chunk_size(chunk_size: Any) -> None:
    if chunk_size is not None and (isinstance(chunk_size, bool) or not isinstance(chunk_size, int | np.integer)):
        raise ArgumentTypeError(f"chunk_size must be a positive integer or None, got {chunk_size!r}.")
    if chunk_size is not None and chunk_size < 1:
        raise ArgumentError(f"chunk_size must be a positive integer or None, got {chunk_size!r}.")


def without_batch_axis(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of one sample's output, which has a leading 1 unless the model dropped it."""
    return shape[1:] if shape[:1] == (1,) else shape


def as_stacked(backend: Backend, seen: Seen) -> Seen:
    """One sample's `Seen`, with its value stacked as that of a batch of one."""

    def stack(own: Arrays) -> Arrays:
        return [backend.xp.reshape(x, (1, *backend.shape(x))) for x in own]

    return seen if seen.value is None else seen._replace(value=nests.map_arrays(backend, stack, seen.value))


def first_state(backend: Backend, seen: Seen) -> Seen:
    """Of stacked states, the first sample's, so that random streams advance as in one plain call."""
    return seen._replace(state={i: backend.part(x, 0, 0, 1)[0] for i, x in seen.state.items()})


def joined(backend: Backend, chunks: list[Seen]) -> Seen:
    """One `Seen` from several whose values are stacked by sample."""
    if chunks[0].value is None:
        return chunks[0]
    flat = [nests.flatten(seen.value, backend) for seen in chunks]
    leaves: list[Array] = []
    for own in zip(*(leaves for leaves, _ in flat), strict=True):
        if not backend.is_array(own[0]):
            # Any other object may hold one sample's arrays, or traced ones.
            leaves.append(own[0] if isinstance(own[0], int | float | str) else None)
        elif len({backend.shape(x)[1:] for x in own}) > 1:
            raise ArgumentError("with_value=True needs every sample's output to have one shape, but they differ.")
        else:
            leaves.append(arrays.joined(backend, list(own)))
    return chunks[0]._replace(value=flat[0][1].unflatten(leaves))


def merged(backend: Backend, chunks: list[Seen], size: int) -> Seen:
    """The `Seen` of the whole batch, with outputs shaped as a batched call gives them."""
    seen = joined(backend, chunks)

    def unstack(array: Array) -> Array:
        shape = (size, *without_batch_axis(backend.shape(array)[1:]))
        return arrays.reshaped(backend, array, shape) if size else arrays.zeros(backend, shape, array)

    if seen.value is None:
        return seen
    return seen._replace(value=nests.map_arrays(backend, lambda own: list(map(unstack, own)), seen.value))
