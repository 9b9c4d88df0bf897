"""Any loader's batches, as NumPy arrays with a checksum of all the data so far."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from unigrad import nests, registry
from unigrad.arguments.inputs import BatchAxis
from unigrad.errors import ArgumentTypeError

Describe = Callable[[Any], Any]  # For a leaf that is no array, number or string.


class Batch(NamedTuple):
    inputs: Any
    targets: Any
    checksum: str  # Of this batch and all before it.

    def size(self) -> int:
        """0 if the arrays lie in a container that only their framework can open."""
        return next(_sizes((self.inputs, self.targets), 0), 0)


def _sizes(nest: Any, axis: int | None) -> Iterator[int]:
    for leaf in nests.flatten(nest, None)[0]:
        if isinstance(leaf, BatchAxis):
            yield from _sizes(leaf.value, leaf.axis)
        elif isinstance(leaf, np.ndarray) and leaf.ndim and axis is not None:
            yield leaf.shape[axis]


def type_name(value: Any) -> str:
    return type(value).__name__


def read(batches: Iterable[Any], describe_object: Describe) -> Generator[Batch, None, None]:
    so_far = ""
    for batch in batches:
        inputs, targets = on_host(_pair(batch))
        so_far = checksum((so_far, inputs, targets), describe_object)
        yield Batch(inputs, targets, so_far)


def on_host(nest: Any) -> Any:
    """NumPy arrays find the model's device by themselves, whichever framework loaded them, and Ray can send them."""
    leaves, structure = nests.flatten(nest, None)
    return structure.unflatten([_to_numpy(leaf) for leaf in leaves])


def checksum(nest: Any, describe_object: Describe = type_name) -> str:
    """Of a nest on the host. It is part of the stored format."""
    leaves, structure = nests.flatten(nest, None)
    described = [(path, _describe(x, describe_object)) for path, x in zip(structure.paths(), leaves, strict=True)]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def array_checksum(array: np.ndarray | np.generic) -> tuple[Any, ...]:
    """A cryptographic hash of every byte would take as long as a small model's gradients."""
    return array.shape, array.dtype.str, google_crc32c.value(np.ascontiguousarray(array).reshape(-1).view(np.uint8))


def _pair(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping | np.ndarray) or registry.owner(batch):
        return batch, None
    if isinstance(batch, tuple | list) and len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    length = f" of length {len(batch)}" if isinstance(batch, tuple | list) else ""
    raise ArgumentTypeError(
        f"Each batch must be (inputs, targets) or inputs alone, got a {type(batch).__name__}{length}. "
        "Regroup it, as in (((a, b), y) for a, b, y in loader)."
    )


def _to_numpy(leaf: Any) -> Any:
    if isinstance(leaf, BatchAxis):
        return BatchAxis(on_host(leaf.value), leaf.axis)
    if (owner := registry.owner(leaf)) and (backend := registry.get(owner)).is_array(leaf):
        return backend.to_numpy(leaf)
    return leaf


def _describe(leaf: Any, describe_object: Describe) -> Any:
    if isinstance(leaf, BatchAxis):
        return checksum(leaf.value, describe_object), None if leaf.axis is None else int(leaf.axis)
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.hasobject:
            return leaf.shape, [_describe(item, describe_object) for item in leaf.flat]
        return array_checksum(leaf)
    return leaf if isinstance(leaf, int | float | complex | str | bytes | None) else describe_object(leaf)
