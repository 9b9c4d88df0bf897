"""Replaces attributes for the time of one pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Gives a class or an object an attribute of its own for a while, past any `__setattr__`."""
    kind: Any = type if isinstance(owner, type) else object
    own = vars(owner).get(name, _ABSENT)
    kind.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        if own is _ABSENT:
            kind.__delattr__(owner, name)
        else:
            kind.__setattr__(owner, name, own)


@contextmanager
def all_patched(patches: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patched(*patch))
        yield
