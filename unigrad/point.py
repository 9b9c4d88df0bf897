"""Every array that a forward pass depends on."""

from __future__ import annotations

from typing import Any, NamedTuple

from unigrad import nests
from unigrad.arguments.selection import Wanted
from unigrad.contract.backend import Array, Arrays


class Point(NamedTuple):
    leaves: list[Any]  # The data.
    arrays: Arrays  # One for each of the model's slots.
    sample: Array | None = None  # See `Run.sample`.

    def primals(self, wanted: Wanted) -> Arrays:
        return [self.leaves[i] for i in wanted.leaves]

    def variables(self, wanted: Wanted) -> Arrays:
        return [self.arrays[i] for i in wanted.slots]

    def take(self, wanted: Wanted) -> Arrays:
        return self.primals(wanted) + self.variables(wanted)

    def moved(self, wanted: Wanted, primals: Arrays, values: Arrays) -> Point:
        leaves = nests.replaced(self.leaves, wanted.leaves, primals)
        return Point(leaves, nests.replaced(self.arrays, wanted.slots, values), self.sample)
