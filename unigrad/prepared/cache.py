"""What a prepared call keeps: the adapted model, and one compiled function for each kind of arguments."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unigrad import nests
from unigrad.arguments.models import Models
from unigrad.contract.backend import Array, Arrays, Backend, Stage
from unigrad.errors import Defeated, Diverged, log
from unigrad.keys import static_key
from unigrad.point import Point
from unigrad.prepared.roster import Roster
from unigrad.provisional import Epilogue, Provisional

CACHE_SIZE = 32


@dataclass
class Trail:
    """What one prepared call did, for `replay.py`."""

    call: Any = None  # Set at its end, if it is still plain.
    plain: bool = True  # Nothing was converted, run directly or written to the model.
    runs: list[tuple[Stage, Arrays, Arrays]] = field(default_factory=list)  # With arguments and outputs.
    checks: list[tuple[Callable[[Backend, Array], None], Array]] = field(default_factory=list)
    delivered: list[tuple[Array, Array]] = field(default_factory=list)  # Before and after their release.
    classes: int | None = None


class Watched(NamedTuple):
    """What a step passes as the model."""

    prepared: Prepared
    trail: Trail


class Prepared:
    """What a step keeps from call to call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._models: Models | None = None
        self._modes: Hashable = None
        self._roster = Roster([])
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()

    def with_model(self, model: Any) -> Prepared:
        other = Prepared(model)
        other._cache = self._cache
        return other

    def adapt(self, backend: Backend, model: Any, like: Array | None) -> Models:
        models = self._models
        place = None if like is None else backend.device(like)
        if models and self._roster.is_intact() and (place, models.modes()) == self._modes and models.is_current():
            return models
        models = self._models = Models(backend, model, like)
        self._modes, self._roster = (place, models.modes()), Roster(models.modules)
        return models

    def recall(self, key: Hashable) -> Any:
        found = self._cache.pop(key, None)
        if found is not None:
            self._cache[key] = found
        return found

    def remember(self, key: Hashable, value: Any) -> None:
        self._cache[key] = value
        if len(self._cache) > CACHE_SIZE:
            self._cache.popitem(last=False)

    def run(self, key: Hashable, loss: Any, fn: Callable[..., Any], point: Point, trail: Trail) -> Any:
        assert self._models is not None
        backend = self._models.backend
        leaves = [*point.leaves, point.sample]
        positions = [i for i, leaf in enumerate(leaves) if backend.is_array(leaf)]
        given = [leaves[i] for i in positions]
        if not all(map(backend.is_concrete, given)):
            return fn(point)  # The caller is compiling already.
        described = tuple(_describe(backend, leaf) for leaf in (*leaves, *point.arrays))
        key = (key, static_key(loss), self._modes, self._models.identity, described)
        found = self.recall(key)
        if found is False:
            return fn(point)
        if found:
            compiled, packer = found
            try:
                results = compiled(given, point.arrays)
            except Defeated as reason:
                log.debug("running this call without the compiled function: %s", reason)
            else:
                trail.runs[1:] = [(compiled, given, results)]  # Two show that there were several.
                return packer.unpack(results)
            return fn(point)

        packer, fixed = nests.Packer(backend), nests.replaced(leaves, positions, [None] * len(positions))

        def stage(given: Arrays, values: Arrays, provisional: list[Provisional]) -> Arrays:
            *leaves, sample = nests.replaced(fixed, positions, given)
            return packer.pack(fn(Point(leaves, values, sample), provisional))

        compiled = Epilogue(backend, stage)
        try:
            results = compiled(given, point.arrays)
        except Exception as error:
            log.debug("running without compiling: %r", error)
        else:
            self.remember(key, (compiled, packer))
            return packer.unpack(results)
        try:
            result = fn(point)
        except Diverged:
            self.remember(key, False)
            raise
        self.remember(key, False)
        return result


def _describe(backend: Backend, leaf: Any) -> Hashable:
    """What a compiled function is made for."""
    if backend.is_array(leaf):
        return backend.shape(leaf), leaf.dtype
    return static_key(leaf)
