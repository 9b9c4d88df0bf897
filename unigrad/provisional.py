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
    """Settles a compiled function's provisional results after it has run.

    The function hands out the operands too. So the slow way is never compiled, and works on the same random draws.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._packer = backend, nests.Packer(backend)
        self._redo: Callable[[Any], Arrays] | None = None

    def outputs(self, outputs: Arrays, provisional: list[Provisional]) -> Arrays:
        """For the trace: all that the function is to return, given its own outputs."""
        if not provisional or provisional[0].slack is None:
            return outputs
        ((results, slack, self._redo, operands, _),) = provisional
        places = {id(result): place for place, result in enumerate(results)}
        self._places = [places.get(id(output)) for output in outputs]
        return [*outputs, slack, *self._packer.pack(operands)]

    def after(self, compiled: Stage) -> Stage:
        def run(arrays: Arrays, variables: Arrays) -> Arrays:
            outputs = compiled(arrays, variables)
            if self._redo is None:
                return outputs
            count = len(self._places)
            if _holds(self._backend, outputs[count]):
                return outputs[:count]
            right = self._redo(self._packer.unpack(outputs[count + 1 :]))
            return [own if place is None else right[place] for own, place in zip(outputs, self._places, strict=False)]

        return run
