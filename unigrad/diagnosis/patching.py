"""Replaces attributes for the time of one pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from unigrad import cleanup


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Gives a class or an object an attribute of its own for a while, past any `__setattr__`."""
    with all_patched([(owner, name, replacement)]):
        yield


@contextmanager
def all_patched(patches: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    with cleanup.Block():
        for patch in patches:
            cleanup.patch(*patch)
        yield
