"""Follows values through the operations of one forward pass, to find where their gradient is cut."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

TO_INTEGER = "a cast to integers"
_STOPS = ("stop_gradient", "detach")
_FLAT = ("round", "rint", "floor", "ceil", "trunc", "fix", "sign")  # Their derivative is zero throughout.
_PICKS = ("argmax", "argmin", "argsort")
_CUTS = {*_STOPS, *_FLAT, *_PICKS, TO_INTEGER}
# The library functions that a user calls in order to cut.
_ENTRIES = {
    *_CUTS, "BlockGrad", "argmax_v2", "argmin_v2", "around", "enter", "init", "pause", "decorate_context",
    "item", "tolist", "numpy", "asnumpy", "asscalar", "array", "asarray", "float", "int", "convert_to_numpy",
    "astype", "cast", "Cast",
}  # fmt: skip


@dataclass(eq=False)
class Cut:
    by: str
    file: str | None
    line: int | None
    number: int  # How many came before it.
    internal: bool = False  # Made by a library function for its own ends, as softmax does.
    leaves: bool = False  # The value leaves the framework, and cannot be followed further.
    lost: int = 0  # The marks whose gradient ends here.

    @property
    def code(self) -> str:
        return linecache.getline(self.file or "", self.line or 0).strip()

    @property
    def brief(self) -> str:
        return f"{self.by} at {os.path.basename(self.file)}:{self.line}" if self.file else self.by

    def __str__(self) -> str:
        return f"{self.by} at {self.file}:{self.line}" if self.file else self.by


class History(NamedTuple):
    marks: int = 0  # One bit for each marked array that a gradient would get back to from here.
    cuts: frozenset[Cut] = frozenset()  # Those that the value has come through.


class Flow:
    def __init__(self, libraries: Sequence[str]) -> None:
        self._libraries = {*libraries, "unigrad", *sys.stdlib_module_names, "numpy", "optree"} - {"__main__"}
        self._histories: dict[int, tuple[Any, History]] = {}  # Holds each array, so that its `id` stays its own.
        self._cuts: dict[tuple[Any, ...], Cut] = {}
        self._marks = 0
        self._pause: Cut | None = None
        self._thread, self._hidden = threading.get_ident(), False

    @property
    def cuts(self) -> list[Cut]:
        """Those that end a gradient."""
        return [cut for cut in self.places if cut.lost]

    @property
    def places(self) -> list[Cut]:
        """Also the stretches without recording in which there was nothing to record."""
        return list(self._cuts.values())

    def history(self, arrays: Iterable[Any]) -> History:
        marks, cuts = 0, frozenset[Cut]()
        for array in arrays:
            if found := self._histories.get(id(array)):
                marks, cuts = marks | found[1].marks, cuts | found[1].cuts
        return History(marks, cuts)

    def mark(self, arrays: Sequence[Any], history: History | None = None) -> int:
        """Start to follow these arrays, and return their bit."""
        bit, self._marks = 1 << self._marks, self._marks + 1
        marks, cuts = history or self.history(arrays)
        self.set(arrays, History(marks | bit, cuts))
        return bit

    def set(self, arrays: Iterable[Any], history: History) -> None:
        self._histories.update((id(array), (array, history)) for array in arrays)

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Hides this thread's operations. Those of other threads are never seen."""
        if not self._is_seen():
            yield
            return
        self._hidden = True
        try:
            yield
        finally:
            self._hidden = False

    # What an inspector reports

    def operation(
        self, name: str, inputs: Sequence[Any], outputs: Sequence[Any], floating: Sequence[Any], paused_by: str = ""
    ) -> None:
        """`name` is NumPy's, "stop_gradient", "detach" or `TO_INTEGER`; any other passes the gradient on.

        `floating` are the outputs that can carry one. `paused_by` names what has turned recording off.
        """
        if name in _CUTS:
            self.cuts_by(name, inputs, outputs)
        elif not self._is_seen():
            return
        elif not paused_by:
            self._pause = None
            if any(history := self.history(inputs)):
                self.set(floating, history)
        elif any(history := self.history(inputs)) or self._pause:  # All of one stretch count as one cut.
            self._pause = self._pause or self._here(paused_by)
            self._sever(self._pause, history, floating)

    def cuts_by(self, by: str, inputs: Sequence[Any], outputs: Sequence[Any] = (), leaves: bool = False) -> None:
        if self._is_seen() and any(history := self.history(inputs)):
            self._sever(self._here(by, leaves) if history.marks else None, history, outputs)

    def leaving(self, by: str, native: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that takes its first argument out of the framework."""

        def read(*args: Any, **kwargs: Any) -> Any:
            self.cuts_by(by, args[:1], leaves=True)
            with self.unseen():
                return native(*args, **kwargs)

        return read

    def pauses(self, by: str) -> None:
        """Recording is being turned off."""
        if self._is_seen():
            self._pause = self._here(by)

    def refused(self, by: str, frames: Iterable[tuple[FrameType, int]]) -> None:
        """The framework raised at a cut. `frames` are the traceback's, outermost first."""
        own = [(frame.f_code.co_filename, line) for frame, line in frames if not self._is_library(frame)]
        file, line = own[-1] if own else (None, None)
        if not any((cut.file, cut.line) == (file, line) for cut in self.cuts):
            self._cuts[by, file, line] = Cut(by, file, line, len(self._cuts), leaves=True, lost=(1 << self._marks) - 1)

    def called(self) -> str:
        """The name of the library function that the user's innermost line is in."""
        return self._user_frame()[1]

    def _is_seen(self) -> bool:
        return self._thread == threading.get_ident() and not self._hidden

    def _sever(self, cut: Cut | None, history: History, outputs: Sequence[Any]) -> None:
        if cut:
            cut.lost |= history.marks
        self.set(outputs, History(0, history.cuts | {cut} if cut else history.cuts))

    def _here(self, by: str, leaves: bool = False) -> Cut:
        frame, called = self._user_frame()
        file, line = (frame.f_code.co_filename, frame.f_lineno) if frame else (None, None)
        internal = frame is None or (bool(called) and called.strip("_") not in _ENTRIES)
        return self._cuts.setdefault((by, file, line), Cut(by, file, line, len(self._cuts), internal, leaves))

    def _user_frame(self) -> tuple[FrameType | None, str]:
        frame, called = inspect.currentframe(), ""
        while frame and self._is_library(frame):
            code, package = frame.f_code, package_of(frame)
            if frame.f_globals.get("__name__") == "unigrad.call":  # Beyond it lies the caller of `explain`.
                return None, called
            forwards = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
            if not package.startswith("unigrad") and package not in sys.stdlib_module_names and not forwards:
                called = code.co_name
            frame = frame.f_back
        return frame, called

    def _is_library(self, frame: FrameType) -> bool:
        package = package_of(frame)
        return package in self._libraries or package.startswith("unigrad_")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
