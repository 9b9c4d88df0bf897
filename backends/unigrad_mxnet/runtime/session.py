"""The state of the call in progress."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx

if TYPE_CHECKING:
    from unigrad_mxnet.runtime.tape import Tape


@dataclass
class Session:
    """One thread at a time has it."""

    thread: int | None = None
    call: object = None
    tape: Tape | None = None
    abstract: int = 0  # How many traces for a replay are under way.
    keeps_history: bool = False  # Whether a native backward pass may follow, for any variables.
    lent: dict[int, Array] = field(default_factory=dict)  # Array -> the one whose handle it holds.
    marked: set[int] = field(default_factory=set)  # The variables of the innermost `vjp`.
    leaves: set[int] = field(default_factory=set)  # Parameters that only get a gradient if they are marked.
    anchors: list[Array] = field(default_factory=list)  # Variables whose gradients are computed and dropped.
    passes: list[Any] = field(default_factory=list)  # The forward passes of models, innermost last.
    lowering: Mapping[str, Any] = field(default_factory=dict)  # Operators to replace with simpler ones.
    operators: set[str] = field(default_factory=set)  # What the innermost `vjp` has run.


session = Session()


def current(arrays: Iterable[Array]) -> list[Array]:
    """What these arrays stand for at this moment."""
    lent = session.lent
    return [lent.get(id(array), array) for array in arrays]


@contextmanager
def standing_in(arrays: Sequence[Array], stand_ins: Sequence[Array]) -> Iterator[None]:
    """Make each array its stand-in, for everyone who holds it: a block, a list or a closure."""
    before, stand_ins, own = session.lent, current(stand_ins), []
    session.lent = before | {id(a): s for a, s in zip(arrays, stand_ins, strict=True)}
    try:
        for array, handle in zip(arrays, list(map(private.handle_of, stand_ins)), strict=True):
            own.append((array, private.handle_of(array)))
            private.lend(array, handle)
        yield
    finally:
        for array, handle in reversed(own):
            private.lend(array, handle)
        session.lent = before


@contextmanager
def untraced() -> Iterator[None]:
    tape, session.tape = session.tape, None
    try:
        yield
    finally:
        session.tape = tape


class recording:
    """Turns recording on or off and leaves the mode alone, which `autograd.record` and `pause` do not."""

    def __init__(self, on: bool) -> None:
        self.on = on

    def __enter__(self) -> None:
        self.before = mx.autograd.set_recording(self.on)

    def __exit__(self, *_: object) -> None:
        mx.autograd.set_recording(self.before)
