"""Undoes what a call changes for its own duration, wherever the call is interrupted.

`try` and `finally` cannot promise that: Ctrl-C may arrive between a change and its `try`, or halfway through the
`finally`. Here the undoing is noted on the thread's one list before the change is made, and stays there until it has
run. What a block fails to undo is thus undone by the block around it.
"""

import contextlib
import functools
import os
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_ABSENT = object()
_pending: defaultdict[int, list[Callable[[], object]]] = defaultdict(list)  # By thread.
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


def later(undo: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """Call this before a change. `undo` must do no harm if the change was never made, or if it runs twice."""
    _pending[threading.get_ident()].append(functools.partial(undo, *args, **kwargs))


def enter(context: contextlib.AbstractContextManager[T]) -> T:
    """Stay in a context until the block ends."""
    stack = contextlib.ExitStack()
    later(stack.close)
    entered = stack.enter_context(context)
    later(stack.close)  # Ahead of whatever the context has noted itself.
    return entered


def patch(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, past any `__setattr__`, until the block ends or until someone else sets it."""
    later(_unpatch, owner, name, value, vars(owner).get(name, _ABSENT))
    _base(owner).__setattr__(owner, name, value)


def _unpatch(owner: Any, name: str, value: Any, before: Any) -> None:
    if vars(owner).get(name, _ABSENT) is not value:
        return
    if before is _ABSENT:
        _base(owner).__delattr__(owner, name)
    else:
        _base(owner).__setattr__(owner, name, before)


def _base(owner: Any) -> Any:
    return type if isinstance(owner, type) else ModuleType if isinstance(owner, ModuleType) else object


class Block:
    """A `with` block that ends by undoing, latest first, all that was noted since it began."""

    # For a block whose start was interrupted.
    _pending: list[Callable[[], object]] = []  # noqa: RUF012
    _depth = 0

    def __enter__(self) -> None:
        self._pending = _pending[threading.get_ident()]
        self._depth = len(self._pending)
        self._pending.append(self)

    def __exit__(self, *error: object) -> None:
        # An interrupted generator gets here when it is collected, long after an outer block did its work.
        if self._pending[self._depth : self._depth + 1] == [self]:
            _unwind(self._pending, self._depth)

    def __call__(self) -> None:
        """On the list, a block only marks where it began."""


def protected(function: Callable[P, T]) -> Callable[P, T]:
    """The function as an outermost block, which also survives an interrupt as it ends."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        pending = _pending[threading.get_ident()]
        depth = len(pending)
        try:
            result = function(*args, **kwargs)
            _unwind(pending, depth)
        except BaseException:
            _unwind(pending, depth)
            raise
        return result

    return call


def _close_abandoned(interrupt: BaseException) -> None:
    """An interrupt inside `contextlib` leaves a generator open, which would reset its state when it is collected."""
    for frame, _ in traceback.walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib) and (generator := getattr(frame.f_locals.get("self"), "gen", None)):
            with contextlib.suppress(Exception):  # It may find its framework's scopes closed already.
                generator.close()


def _unwind(pending: list[Callable[[], object]], depth: int) -> None:
    if isinstance(error := sys.exception(), KeyboardInterrupt):
        _close_abandoned(error)
    while (last := len(pending) - 1) >= depth:
        undo = pending[last]
        try:
            undo()
        except BaseException:
            try:
                _unwind(pending, last + 1)  # What it has noted itself, such as a lock.
                del pending[last:]
                undo()  # One more try: it may have been interrupted.
            finally:
                _unwind(pending, depth)
            raise
        del pending[last:]


class Lock:
    """Re-entrant, and free in a process that another thread forks."""

    def __init__(self) -> None:
        self._lock: Any = threading.RLock()
        _locks.add(self)

    def hold(self) -> None:
        """Until the block ends."""
        if not self._lock._is_owned():
            later(self._release)
            self._lock.acquire()

    def _release(self) -> None:
        if self._lock._is_owned():
            self._lock.release()

    def _renew(self) -> None:
        if not self._lock._is_owned():
            self._lock = threading.RLock()


def _end_other_threads_calls() -> None:
    """A forked process has none of the other threads, so their calls would stay half done for good."""
    for lock in _locks:  # First, as an undoing may need one.
        lock._renew()
    for thread in [thread for thread, pending in _pending.items() if pending and thread != threading.get_ident()]:
        # In a thread of its own, which takes whatever was meant for the lost thread's own state.
        heir = threading.Thread(target=_unwind, args=(_pending.pop(thread), 0))
        heir.start()
        heir.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_other_threads_calls)
