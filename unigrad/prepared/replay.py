"""A shortcut for prepared calls that are one compiled function and nothing more.

On a small model, making sense of the arguments takes longer than the gradient. If a call on plain native arrays only
handed on its compiled function's outputs, the next one with the same shapes goes straight to that function.
"""

from __future__ import annotations

from typing import Any

from unigrad import nests
from unigrad.arguments import losses, masks
from unigrad.call import Call, is_nested
from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated
from unigrad.prepared.cache import Prepared, Trail


class Replay:
    def __init__(self, call: Call, trail: Trail, given: Arrays, result: Any) -> None:
        """Raises `LookupError` if the call did more than can be replayed."""
        ((self._compiled, self._arguments, outputs),) = trail.runs
        backend, data = call.backend, call.data
        self._backend, self._models = backend, call.models
        self._given, self._held = self._describe(given), self._describe(call.point.arrays)
        self._devices = list(map(backend.device, given))
        places = {id(array): place for place, array in enumerate(self._arguments)}
        self._places = [places[id(leaf)] for leaf in data.leaves if backend.is_array(leaf)][: len(given)]
        if len(places) < len(self._arguments):
            raise LookupError("one array stands in two places")
        self._arguments = nests.replaced(self._arguments, self._places, [None] * len(given))

        sources = {id(array): place for place, array in enumerate(outputs)}
        self._checks = [(check, sources[id(array)]) for check, array in trail.checks]
        self._classes, self._all_count = trail.classes, call.all_count
        self._packer = nests.Packer(backend)
        origins = {id(released): array for array, released in trail.delivered}
        self._results = [sources[id(origins[id(array)])] for array in self._packer.pack(result)]

    def _describe(self, arrays: Arrays) -> list[Any]:
        shape = self._backend.shape
        return [(shape(array), array.dtype) for array in arrays]

    def run(self, prepared: Prepared, given: Arrays) -> Any:
        """`NotImplemented` if anything differs from the recorded call."""
        backend = self._backend
        if not all(map(backend.is_array, given)) or self._describe(given) != self._given or is_nested():
            return NotImplemented
        if backend.transforming() or not all(map(backend.is_concrete, given)) or masks.find(backend, given):
            return NotImplemented
        with backend.scope(False), backend.beside(given[0]):
            if list(map(backend.device, given)) != self._devices:
                return NotImplemented
            if prepared.adapt(backend, prepared.model, given[0]) is not self._models:
                return NotImplemented
            if self._describe(held := self._models.read()) != self._held:
                return NotImplemented
            if self._classes is not None:
                labels = losses.Labels(backend.to_numpy(given[1]))
                if labels.all_count != self._all_count:
                    return NotImplemented
                labels.check(self._classes)
            arguments = nests.replaced(self._arguments, self._places, map(backend.detach, given))
            try:
                outputs = self._compiled(arguments, held)
            except Defeated:
                return NotImplemented
            for check, place in self._checks:
                check(backend, outputs[place])
            return self._packer.unpack(backend.release([outputs[place] for place in self._results], False))

    @staticmethod
    def of(trail: Trail, given: Arrays, result: Any) -> Replay | None:
        call = trail.call
        if not call or len(trail.runs) != 1 or not all(map(call.backend.is_array, given)):
            return None
        try:
            return Replay(call, trail, given, result)
        except LookupError:
            return None
