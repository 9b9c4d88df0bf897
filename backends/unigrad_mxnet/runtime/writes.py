"""Puts back the weights that a pass writes to.

A view or a detached alias does not say whose memory it has. So the first write to any array that the call did not
make saves all weights, and those that then differ are put back. An ordinary pass makes no such write.
"""

from collections.abc import Iterable
from typing import Any

from unigrad import cleanup
from unigrad.contract.backend import Preserved
from unigrad_mxnet import private
from unigrad_mxnet.private import Array
from unigrad_mxnet.runtime.operators import dtype_of
from unigrad_mxnet.runtime.session import change, current, recording, session, untraced


class Guard(Preserved):
    """It sees writes, and undoes them in the end, for as long as the `cleanup` block that it was made in."""

    def __init__(self, arrays: Iterable[Array]) -> None:
        # An array may hold another's handle by the time of a write, so its own is kept beside it.
        self._watched: list[tuple[Array, Any]] = []
        self._saved: list[tuple[Array, Array] | None] = []  # An alias, and its old value.
        self.written = False  # Since the last `restore`.
        self.watch(arrays)
        change(guards=[*session.guards, self])
        cleanup.later(self._end)

    def watch(self, arrays: Iterable[Array]) -> None:
        for array in current(arrays):
            self._watched.append((array, handle := private.handle_of(array)))
            session.allocated.pop(id(handle), None)  # It no longer counts as new.
            private.claim_fresh(array, session.call)

    def save(self) -> None:
        with recording(False):
            for array, handle in self._watched[len(self._saved) :]:
                alias = private.alias(handle) if type(array) in private.DENSE and array.size else None
                self._saved.append(None if alias is None else (alias, private.invoke("_copy", [alias], {})[0]))
        self.written = True

    def _differing(self) -> dict[int, tuple[Array, Array]]:
        if not self.written:
            return {}
        with untraced():
            saved = ((position, pair) for position, pair in enumerate(self._saved) if pair)
            return {i: (new, old) for i, (new, old) in saved if new.asnumpy().tobytes() != old.asnumpy().tobytes()}

    def changed(self) -> dict[int, Array]:
        with recording(False):
            return {i: private.invoke("_copy", [new], {})[0] for i, (new, _) in self._differing().items()}

    def restore(self) -> None:
        for alias, old in self._differing().values():
            overwrite(alias, old)
        self.written = False

    def _end(self) -> None:
        self.restore()
        self._watched, self._saved = [], []


def before_write(targets: Iterable[Array]) -> None:
    targets = list(targets)
    for forward in session.passes:
        forward.before_write(targets)
    if not all(map(_is_new, current(targets))):
        if session.tape:
            session.tape.effects.append("writes to an array in place")
        for guard in session.guards:
            guard.save()


def _is_new(array: Array) -> bool:
    return private.is_fresh(array, session.call) or id(private.handle_of(array)) in session.allocated


def overwrite(array: Array, value: Array) -> None:
    """In place, so that the array keeps its gradient buffer and a `static_alloc` graph its address."""
    with recording(False):
        clear(array)
        private.invoke("_copyto", [value], {}, array)


def clear(array: Array) -> None:
    """After an inference pass oneDNN may hold a kernel in a layout that nothing can be copied to."""
    private.invoke("_zeros", [], {"shape": array.shape, "dtype": dtype_of(array)}, array)
