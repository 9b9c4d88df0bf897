"""Results of a quick computation that knows when it cannot be trusted, and the slower one to use then."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from unigrad import nests
from unigrad.contract.backend import Array, Arrays, Backend, Stage


def doubtful(backend: Backend, slack: Array) -> Array:
    """True where `slack` is negative or NaN. Grappler would turn `not slack >= 0` into a test that NaN fails."""
    return backend.xp.not_equal(backend.xp.abs(slack), slack)


def any_doubtful(backend: Backend, slack: Array) -> Array:
    """Of shape (1,)."""
    return backend.xp.reshape(backend.xp.any(doubtful(backend, slack)), (1,))


def _holds(backend: Backend, slack: Array) -> bool:
    return bool(backend.to_numpy(slack).min() >= 0)


class Provisional(NamedTuple):
    results: Arrays
    slack: Array | None  # The results hold if all of it is at least zero.
    redo: Callable[[Any], Arrays]  # Gives the right ones from `operands`, and closes over no array.
    operands: Any  # A nest.
    redo_traced: Callable[[], Arrays] | None = None  # The same, in a form that compiles faster.

    def settled(self, backend: Backend) -> Arrays:
        if self.slack is None:
            return self.results
        if backend.is_concrete(self.slack):
            return self.results if _holds(backend, self.slack) else self.redo(self.operands)
        redo = self.redo_traced or functools.partial(self.redo, self.operands)
        return backend.repeat_where(any_doubtful(backend, self.slack), lambda *_: redo(), self.results)


class Epilogue:
    """A compiled function whose provisional results are settled after it has run.

    It hands out the operands too. So the slow way is never compiled, and works on the same random draws. Where draws
    come from the arguments, a run can be repeated, and the operands stay inside until they are first needed.
    """

    def __init__(self, backend: Backend, fn: Callable[[Arrays, Arrays, list[Provisional]], Arrays]) -> None:
        self._backend, self._fn, self._packer = backend, fn, nests.Packer(backend)
        self._with_operands = not backend.immutable
        self._compiled: Stage | None = None
        self._redo: Callable[[Any], Arrays] | None = None

    def _stage(self, arrays: Arrays, variables: Arrays) -> Arrays:
        provisional: list[Provisional] = []
        outputs = self._fn(arrays, variables, provisional)
        if not provisional or provisional[0].slack is None:
            return outputs
        ((results, slack, self._redo, operands, _),) = provisional
        places = {id(result): place for place, result in enumerate(results)}
        self._places = [places.get(id(output)) for output in outputs]
        return [*outputs, slack, *(self._packer.pack(operands) if self._with_operands else ())]

    def __call__(self, arrays: Arrays, variables: Arrays) -> Arrays:
        self._compiled = self._compiled or self._backend.compile(self._stage, arrays, variables)
        outputs = self._compiled(arrays, variables)
        if self._redo is None:
            return outputs
        count = len(self._places)
        if _holds(self._backend, outputs[count]):
            return outputs[:count]
        if not self._with_operands:
            self._compiled, self._with_operands = None, True
            return self(arrays, variables)
        right = self._redo(self._packer.unpack(outputs[count + 1 :]))
        return [own if place is None else right[place] for own, place in zip(outputs, self._places, strict=False)]
