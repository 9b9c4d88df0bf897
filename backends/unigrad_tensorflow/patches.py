"""Changes to a framework that last until the enclosing `cleanup.Block` ends. It imports no framework."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unigrad import cleanup

# An object, one of its attributes, and what makes the replacement from the present value.
Wrap = tuple[Any, str, Callable[[Any], Any]]

_ABSENT = object()


class _Patch(NamedTuple):
    original: Any
    replacement: Any
    users: set[object]


_patches: dict[tuple[int, str], _Patch] = {}
_lock = cleanup.Lock()


def assign(owner: Any, name: str, value: Any) -> None:
    """For state that only this thread sees."""
    cleanup.later(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def keeping(lists: Iterable[list[Any]]) -> Iterator[None]:
    """Each list gets its present items back."""
    before = [(own, own[:]) for own in lists]

    def restore() -> None:
        for own, items in before:
            own[:] = items

    cleanup.later(restore)
    try:
        yield
    finally:
        restore()


def hold(wraps: Sequence[Wrap]) -> None:
    """Threads share a replacement, so it must act as the original on a thread that has not asked for it."""
    user = object()
    cleanup.later(_release, wraps, user)
    with cleanup.Block():
        _lock.hold()
        for owner, name, make in wraps:
            key = id(owner), name
            if key not in _patches:
                _patches[key] = _Patch(vars(owner).get(name, _ABSENT), make(getattr(owner, name, None)), set())
                _put(owner, name, _patches[key].replacement)
            _patches[key].users.add(user)


def _release(wraps: Sequence[Wrap], user: object) -> None:
    with cleanup.Block():
        _lock.hold()
        for owner, name, _ in wraps:
            if patch := _patches.get((id(owner), name)):
                patch.users.discard(user)
                if not patch.users:
                    if vars(owner).get(name) is patch.replacement:  # Or the user has patched it since.
                        _put(owner, name, patch.original)
                    del _patches[id(owner), name]


def _put(owner: Any, name: str, value: Any) -> None:
    """Past a layer's own `__setattr__`, which tracks what it is given."""
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value
