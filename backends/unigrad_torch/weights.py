"""Puts back what a pass writes to weights, without copying those that it leaves alone."""

import weakref
from collections import defaultdict
from typing import Any

import torch

from unigrad import cleanup
from unigrad.contract.backend import Arrays, Preserved
from unigrad_torch import private

# Weights that cannot be copied on write are copied at once up to this many bytes. Beyond, each operator is watched.
_SMALL = 1 << 22
_preserved: set[int | None] = set()  # Storages, which a nested call leaves to the one around it.
# Storages that are not shared lazily. One that a write has moved holds its old memory, as a raw pointer may remain.
_unshared: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def never_share(tensor: Any) -> None:
    """For a weight that kernels ask to write to, though they only read it."""
    if _is_plain(tensor):
        _unshared.setdefault(tensor.untyped_storage())


class _Weight:
    def __init__(self, tensor: Any) -> None:
        self.tensor, self.data, self.lazy, self.was_changed = tensor, tensor.data, False, False
        self.copy: Any = None
        storage = tensor.untyped_storage()
        if storage.resizable() and storage not in _unshared:  # Memory that is NumPy's or a file's is not resizable.
            try:
                self.copy, self.lazy = private.lazy_clone(self.data), True
            except RuntimeError:
                return

    def keep(self) -> None:
        if self.copy is None:
            self.copy = self.data.clone()

    def is_rebound(self) -> bool:
        return not self.tensor.is_set_to(self.data)

    def is_written(self) -> bool:
        if self.copy is None or (self.lazy and private.shares_lazily(self.data)):
            return False
        return not (torch.equal(self.data, self.copy) or torch.allclose(self.data, self.copy, 0, 0, equal_nan=True))

    def move_back(self) -> None:
        """A write has left the old memory to the copy."""
        if self.lazy and not private.shares_lazily(self.data):
            storage = self.data.untyped_storage()
            if not (storage.resizable() and private.swap_memory(storage, self.copy.untyped_storage())):
                _unshared[storage] = self.copy


class PreservedWeights(Preserved):
    def __init__(self, tensors: Arrays, graph: bool) -> None:
        self._graph, self._watcher = graph, None
        self._weights: dict[int, _Weight] = {}
        with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
            storages = {i: private.storage_id(x) for i, x in enumerate(tensors) if _is_plain(x)}
            storages = {i: storage for i, storage in storages.items() if storage not in _preserved}
            cleanup.later(self._release, list(storages.values()))
            _preserved.update(storages.values())
            self._weights = {i: _Weight(tensors[i]) for i in storages}
            foreign = [weight for weight in self._weights.values() if not weight.lazy]
            if sum(weight.data.nbytes for weight in foreign) > _SMALL:
                self._watcher = _CopyBeforeWrite(foreign)
            else:
                for weight in foreign:
                    weight.keep()

    def watching(self) -> Any:
        return self._watcher or super().watching()

    def changed(self) -> dict[int, Any]:
        with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
            return {i: w.tensor.data.clone() for i, w in self._weights.items() if w.is_rebound() or w.is_written()}

    def restore(self) -> None:
        with private.no_function_modes(), private.no_dispatch_modes(), private.no_transforms():
            for weight in self._weights.values():
                if weight.is_rebound():
                    weight.was_changed, weight.tensor.data = True, weight.data
                if weight.is_written():
                    weight.was_changed = True
                    weight.data.copy_(weight.copy)

    def _release(self, storages: list[int | None]) -> None:
        self.restore()
        _preserved.difference_update(storages)
        with private.no_function_modes():
            for weight in self._weights.values():
                weight.move_back()
                if weight.was_changed and self._graph:  # A later backward pass that needs what a pass saw then raises.
                    torch.autograd.graph.increment_version(weight.tensor)
            for weight in self._weights.values():
                weight.copy, weight.lazy = None, False
            for weight in self._weights.values():
                weight.data.data_ptr()  # The memory's only owner takes it back, without a copy.


def _is_plain(tensor: Any) -> bool:
    """Whether it has memory of its own."""
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not (dispatches or tensor.is_meta or private.is_transformed(tensor))


class _CopyBeforeWrite(private.DispatchMode):
    def __init__(self, weights: list[_Weight]) -> None:
        super().__init__()
        self._weights = defaultdict(list)
        for weight in weights:
            self._weights[private.storage_id(weight.data)].append(weight)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A detached tensor may be on its way to NumPy.
        for tensor in args if func is torch.ops.aten.detach.default else private.written_arguments(func, args, kwargs):
            for weight in self._weights.get(private.storage_id(tensor), ()):
                with private.no_dispatch_modes():
                    weight.keep()
        return func(*args, **kwargs)
