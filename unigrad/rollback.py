"""Puts back what passes write to weights, and tells a layer that initialises itself from one that always writes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

from unigrad import cleanup, nests
from unigrad.arguments.models import Models
from unigrad.contract.backend import Array, Arrays, Backend, Preserved

T = TypeVar("T")
Written = dict[int, Array]  # New values, by the id of their slot's origin.

# The origins, by id, of slots that have been tried: those that every pass writes to, and those that a first one did.
_recurring: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_initialised: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class FirstWrite(BaseException):
    """A pass may have initialised a layer, so the call starts again. No fallback catches this."""

    def __init__(self, suspects: Collection[int], irrevocable: Written) -> None:
        self.suspects, self.irrevocable = suspects, irrevocable


class _LeftToModules(Preserved):
    """Where no array can be written to. Modules report what a pass has put in their variables."""

    def changed(self) -> dict[int, Array]:
        return {}

    def restore(self) -> None:
        pass


class Rollback:
    """For the passes of one call. Each starts from the same weights, as does whatever follows the `cleanup` block."""

    def __init__(self, models: Models, arrays: Arrays, graph: bool) -> None:
        self._models, self._arrays, self._used = models, arrays, False
        self._positions = [i for i, slot in enumerate(models.slots) if slot.role in ("weight", "frozen")]
        self._weights = models.backend.preserve([arrays[i] for i in self._positions], graph)
        if self._weights is None and any(module.attributes() for module in models.modules):
            self._weights = _LeftToModules()
        self._rewind: Callable[[], None] | None = None
        cleanup.later(self._rewind_attributes)

    def run(self, forward: Callable[[bool], T], on_write: str) -> T:
        """`forward` is told whether the call observes this pass.

        `on_write`, for a new kind of write: "restart" the call, "rewind" the attributes later, or "ignore" it.
        """
        if self._weights is None:
            return forward(True)
        if self._used:  # Not earlier: a backward pass needs the weights that its forward pass saw.
            self._weights.restore()
            self._rewind_attributes()
        self._used, self._rewind = True, None if on_write == "ignore" else attribute_snapshot(self._models)
        with self._weights.watching():
            result = forward(True)
        changed, slots = self._changed_weights(), self._models.slots
        flagged = [member.slots[i] for member in self._models.members if member.module for i in member.module.flagged()]
        suspects = {key for key in (*changed, *(id(slots[i].origin) for i in flagged)) if key not in _recurring}
        if not suspects:
            self._rewind = None
        elif on_write == "restart" and not all(key in _initialised for key in suspects):
            first = self.written(self._arrays)
            if changed:  # A layer may keep its note where it cannot be put back, as in a closure.
                self.run(lambda _: forward(False), "rewind")
            again = self.written(self._arrays)
            raise FirstWrite(suspects, {key: value for key, value in first.items() if key not in again})
        return result

    def written(self, arrays: Arrays) -> Written:
        """All that the last pass, which was given these arrays, has changed."""
        if self._weights is None:
            return {}
        backend, changed = self._models.backend, self._changed_weights() | (taken_back := self._taken_back())
        for slot, now, before in zip(self._models.slots, self._models.read(), arrays, strict=True):
            if id(slot.origin) in taken_back:
                if not _differs(backend, taken_back[id(slot.origin)], before):
                    del changed[id(slot.origin)]
            elif now is not before and now is not None and _differs(backend, now, before):
                changed[id(slot.origin)] = backend.snapshot(now)
        return changed

    def _changed_weights(self) -> Written:
        assert self._weights
        slots, taken_back = self._models.slots, self._taken_back()
        changed = ((slots[self._positions[i]].origin, x) for i, x in self._weights.changed().items())
        # A bare NDArray takes no weak reference, and belongs to no layer that could initialise itself.
        found = {id(origin): x for origin, x in changed if type(origin).__weakrefoffset__}
        trained = {id(slot.origin) for slot in slots if slot.role == "weight"} if taken_back else ()
        return found | {key: x for key, x in taken_back.items() if key in trained}

    def _taken_back(self) -> Written:
        return {key: x for module in self._models.modules for key, x in module.taken_back().items()}

    def _rewind_attributes(self) -> None:
        if self._rewind:
            self._rewind()
        self._rewind = None


def _differs(backend: Backend, a: Array, b: Array) -> bool:
    return backend.is_concrete(a) and not np.array_equal(backend.to_numpy(a), backend.to_numpy(b), equal_nan=True)


def _may_be_a_flag(models: Models, position: int, value: Array) -> bool:
    """Gluon has no buffers, so a layer often notes in a frozen scalar that it has been initialised."""
    return models.slots[position].role == "frozen" and math.prod(models.backend.shape(value)) == 1


def attribute_snapshot(models: Models) -> Callable[[], None]:
    """A function that puts the layers' plain attributes back as they are now."""
    pairs = [(own, own.copy()) for module in models.modules for own in module.attributes()]

    def rewind() -> None:
        for own, before in pairs:
            own.update(before)
            for key in own.keys() - before.keys():
                del own[key]

    return rewind


def initialise(models: Models, trial: Callable[[Arrays], Written], seen: FirstWrite) -> None:
    """Keep what a first pass on the whole batch writes, unless a second writes there too. `trial` runs such a pass."""
    positions = {id(slot.origin): i for i, slot in enumerate(models.slots)}
    arrays, rewind = models.read(), attribute_snapshot(models)
    with cleanup.Block():
        cleanup.later(lambda: rewind())
        first = seen.irrevocable | trial(arrays)
        as_initialised = attribute_snapshot(models)
        state = {positions[key]: value for key, value in first.items() if models.slots[positions[key]].role == "state"}
        flags = {key: value for key, value in first.items() if _may_be_a_flag(models, positions[key], value)}
        state |= {positions[key]: value for key, value in flags.items()}
        again = trial(nests.replaced(arrays, list(state), state.values()))
        once = {key: value for key, value in first.items() if key not in again and key not in flags}
        if not once.keys().isdisjoint(seen.suspects):
            once |= flags
            models.write({positions[key]: value for key, value in once.items()})
            rewind = as_initialised
    for key in (*seen.suspects, *again):
        (_initialised if key in once else _recurring)[key] = _keeper(models, positions[key])


def _keeper(models: Models, position: int) -> Any:
    """What lives as long as a slot's origin and takes a weak reference, which an NNX Variable does not."""
    origin = models.slots[position].origin
    return origin if type(origin).__weakrefoffset__ else models.owner(position)
