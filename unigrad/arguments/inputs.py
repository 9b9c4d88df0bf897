"""The data of a call: inputs, targets and vectors, as one list of leaves on the model's device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from unigrad import arrays, nests, registry
from unigrad.arguments import masks
from unigrad.contract.backend import Array, Arrays, Backend
from unigrad.errors import ArgumentTypeError
from unigrad.grads import Grads

_REAL = {"complex64": "float32", "complex128": "float64"}
_DOUBLE = ("float64", "complex128")


class BatchAxis:
    def __init__(self, value: Any, axis: int | None) -> None:
        self.value, self.axis = value, axis


def batch_axis(value: Any, axis: int | None) -> BatchAxis:
    """Mark the axis that per-sample calls split `value` on. `None` shares it between all samples."""
    if axis is not None and (isinstance(axis, bool) or not isinstance(axis, int | np.integer)):
        raise ArgumentTypeError(f"batch_axis takes an integer axis or None, got {axis!r}.")
    return BatchAxis(value, axis)


class Part(NamedTuple):
    """Where one argument lies among the leaves."""

    structure: nests.Structure
    start: int
    stop: int

    def nest(self, leaves: list[Any]) -> Any:
        return self.structure.unflatten(leaves[self.start : self.stop])


class Data:
    def __init__(self, backend: Backend, inputs: Any, targets: Any, vector: Any) -> None:
        self.backend = backend
        self.leaves: list[Any] = []
        self.axes: list[int | None] = []  # Each leaf's batch axis.
        self.inputs = self._add(dict(inputs) if isinstance(inputs, Mapping) else inputs)
        self.given_inputs = inputs
        # A sequence without arrays is one leaf, so that it can be split into samples as an array is.
        self.targets = self._add(targets, lambda part: (type(part) is list or part is targets) and is_plain(part))
        found = masks.find(backend, self.leaves[: self.inputs.stop])
        marked = {i: BatchAxis(mask, self.axes[i]) for i, mask in found.items()}
        self.masks = self._add(marked) if marked else None
        self.vector = self._add(dict(vector) if isinstance(vector, Grads) else vector)  # Without its norms.
        self.like = next((leaf for leaf in self.leaves if backend.is_array(leaf)), None)
        given = self.leaves[: self.inputs.stop]
        self.from_host = not any(map(backend.is_array, given)) and any(
            _is_host(leaf) or is_number(leaf) for leaf in given
        )

    def _add(self, nest: Any, is_leaf: Callable[[Any], bool] | None = None) -> Part:
        leaves, structure = nests.flatten(nest, self.backend, is_leaf)
        axes: list[int | None] = [0] * len(leaves)
        if any(isinstance(leaf, BatchAxis) for leaf in leaves):
            marked = [leaf if isinstance(leaf, BatchAxis) else BatchAxis(leaf, 0) for leaf in leaves]
            axes = [mark.axis for mark in marked for _ in nests.flatten(mark.value, self.backend, is_leaf)[0]]
            nest = structure.unflatten([mark.value for mark in marked])
            leaves, structure = nests.flatten(nest, self.backend, is_leaf)
        start = len(self.leaves)
        self.leaves += map(_unwrapped, leaves)
        self.axes += axes
        return Part(structure, start, len(self.leaves))

    def choose_dtype(self, weights: Arrays, unbuilt: str | None = None) -> bool:
        """Settle where NumPy leaves go: to the model, or else beside the inputs. Returns whether it takes float64.

        `unbuilt` is the dtype of weights that are still to be made.
        """
        backend, given = self.backend, self.leaves[: self.inputs.stop]
        guide = next((leaf for leaf in (*weights, *given) if arrays.is_inexact(backend, leaf)), None)
        self._guided = guide is not None or bool(unbuilt)  # Otherwise each NumPy input keeps its own dtype.
        if guide is not None:
            self.like, self.dtype = guide, backend.dtype(guide)
            return self.dtype in _DOUBLE or any(backend.is_array(x) and backend.dtype(x) in _DOUBLE for x in given)
        floats = [_narrowed(leaf.dtype).name for leaf in given if _is_host(leaf) and leaf.dtype.kind in "fc"]
        floats = [unbuilt] if unbuilt else floats or ["float64" if any(map(is_number, given)) else "float32"]
        self.dtype = floats[0]
        return any(dtype in _DOUBLE for dtype in floats)

    def convert(self, graph: bool, keep_dtypes: bool = False) -> None:
        for i, leaf in enumerate(self.leaves):
            if _is_host(leaf):
                self.leaves[i] = self.native(leaf, keep_dtypes or (not self._guided and i < self.inputs.stop))
            elif not graph and self.backend.is_array(leaf):
                self.leaves[i] = self.backend.detach(leaf)

    def native(self, value: Any, keep_dtype: bool = False) -> Array:
        value = np.asarray(value)
        value = value.astype(_narrowed(value.dtype), copy=False)
        real = _REAL.get(self.dtype, self.dtype)
        dtypes = {} if keep_dtype else {"f": real, "c": "complex128" if real == "float64" else "complex64"}
        return self.backend.from_numpy(value, dtypes.get(value.dtype.kind) or value.dtype.name, self.like)

    def arguments(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        inputs = self.inputs.nest(leaves)
        if isinstance(inputs, dict):
            return (), inputs
        return (tuple(inputs) if isinstance(inputs, tuple) else (inputs,)), {}


def is_plain(value: Any) -> bool:
    """Whether it is a list or a tuple of numbers or strings, at any depth."""
    if type(value) not in (list, tuple) or not value:
        return False
    return all(isinstance(leaf, Number | str | bytes | np.bool_ | None) for leaf in nests.flatten(value, None)[0])


def _unwrapped(leaf: Any) -> Any:
    """A model library's variable counts as the array that it holds."""
    guest = registry.guest_of(leaf)
    return guest.unwrap(leaf) if guest and hasattr(guest, "unwrap") else leaf


def _narrowed(dtype: np.dtype) -> np.dtype:
    """The nearest dtype that frameworks have: in the machine's byte order, and no wider than double."""
    if dtype.char in "gG":
        return np.dtype(np.float64 if dtype.kind == "f" else np.complex128)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _is_host(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.inexact) and value.dtype.kind in "biufc"


def is_number(value: Any) -> bool:
    return isinstance(value, float | complex)
