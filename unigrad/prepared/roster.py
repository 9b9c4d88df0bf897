"""Notices a layer or a parameter that was added, removed or replaced."""

import operator
from collections.abc import Iterable

from unigrad.contract.module import Module


class Roster:
    """What the modules' containers hold now. A step asks on each call, so the comparison has no Python loop."""

    def __init__(self, modules: Iterable[Module]) -> None:
        holders = [holder for module in modules for holder in module.holders()]
        self._containers = [container for container, _ in holders]
        self._sizes = list(map(len, self._containers))
        self._owners = [container for container, keys in holders for _ in keys]
        self._keys = [key for _, keys in holders for key in keys]
        self._members = list(map(operator.getitem, self._owners, self._keys))

    def is_intact(self) -> bool:
        now = map(operator.getitem, self._owners, self._keys)
        try:
            return list(map(len, self._containers)) == self._sizes and all(map(operator.is_, now, self._members))
        except KeyError:
            return False
