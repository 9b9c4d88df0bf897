"""A shortcut for prepared calls that are one compiled function and nothing more.

On a small model, making sense of the arguments takes longer than the gradient. If a call on plain native arrays only
handed on its compiled function's outputs, the next one with the same shapes goes straight to that function.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unigrad import nests
from unigrad.arguments import losses
from unigrad.call import Call, is_nested
from unigrad.contract.backend import Arrays, Backend
from unigrad.grads import Grads
from unigrad.staging import Prepared, Trail


def signature(backend: Backend, arrays: Arrays) -> list[Any]:
    return [(backend.shape(array), array.dtype) for array in arrays]


class Replay:
    def __init__(self, call: Call, trail: Trail, given: Arrays, result: Any) -> None:
        """Raises `LookupError` if the call did more than can be replayed."""
        ((self._compiled, self._arguments, outputs),) = trail.runs
        backend, data = call.backend, call.data
        self._backend, self._models = backend, call.models
        self._given, self._held = signature(backend, given), signature(backend, call.point.arrays)
        self._devices = list(map(backend.device, given))
        places = {id(array): place for place, array in enumerate(self._arguments)}
        self._places = [places[id(leaf)] for leaf in data.leaves if backend.is_array(leaf)][: len(given)]
        if len(places) < len(self._arguments):
            raise LookupError("one array stands in two places")
        self._arguments = nests.replaced(self._arguments, self._places, [None] * len(given))

        sources = {id(array): place for place, array in enumerate(outputs)}
        self._checks = [(check, sources[id(array)]) for check, array in trail.checks]
        self._classes, self._all_count = trail.classes, call.all_count
        results, self._rebuild = _taken_apart(backend, result)
        origins = {id(released): array for array, released in trail.delivered}
        self._results = [sources[id(origins[id(array)])] for array in results]

    def __call__(self, prepared: Prepared, given: Arrays) -> Any:
        """`NotImplemented` if anything differs from the recorded call."""
        backend = self._backend
        if not all(map(backend.is_array, given)) or signature(backend, given) != self._given or is_nested():
            return NotImplemented
        if backend.transforming() or not all(map(backend.is_concrete, given)):
            return NotImplemented
        with backend.scope(False), backend.beside(given[0]):
            if list(map(backend.device, given)) != self._devices:
                return NotImplemented
            if prepared.adapt(backend, prepared.model, given[0]) is not self._models:
                return NotImplemented
            if signature(backend, held := self._models.read()) != self._held:
                return NotImplemented
            if self._classes is not None:
                labels = losses.Labels(backend.to_numpy(given[1]))
                if labels.all_count != self._all_count:
                    return NotImplemented
                labels.check(self._classes)
            outputs = self._compiled(nests.replaced(self._arguments, self._places, map(backend.detach, given)), held)
            for check, place in self._checks:
                check(backend, outputs[place])
            return self._rebuild(backend.release([outputs[place] for place in self._results], False))

    @staticmethod
    def of(trail: Trail, given: Arrays, result: Any) -> Replay | None:
        call = trail.call
        if not call or len(trail.runs) != 1 or not trail.plain or not all(map(call.backend.is_array, given)):
            return None
        try:
            return Replay(call, trail, given, result)
        except LookupError:
            return None


def _taken_apart(backend: Backend, result: Any) -> tuple[Arrays, Callable[[Arrays], Any]]:
    if not isinstance(result, Grads):
        if any(isinstance(leaf, Grads) for leaf in nests.flatten(result, backend, lambda x: isinstance(x, Grads))[0]):
            raise LookupError("a nest of Grads")
        packer = nests.Packer(backend)
        return packer.pack(result), packer.unpack
    names, source, norms = list(result), result.source, [] if result.sample_norms is None else [result.sample_norms]

    def rebuild(arrays: Arrays) -> Grads:
        return backend.wrap_grads(Grads(zip(names, arrays, strict=False), source, *arrays[len(names) :]))

    return [*result.values(), *norms], rebuild
