"""The state of the call in progress."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from unigrad import cleanup
from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx

if TYPE_CHECKING:
    from unigrad_mxnet.runtime.tape import Tape
    from unigrad_mxnet.runtime.writes import Guard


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
    guards: list[Guard] = field(default_factory=list)  # Of the models in the call.
    allocated: dict[int, Any] = field(default_factory=dict)  # The handles of the arrays that were made empty.


session = Session()


def change(**fields: Any) -> None:
    """Set fields of the session until the block ends."""
    cleanup.later(vars(session).update, {name: getattr(session, name) for name in fields})
    vars(session).update(fields)


def start_recording() -> None:
    """Until the block ends."""
    cleanup.later(mx.autograd.set_recording, mx.autograd.is_recording())
    mx.autograd.set_recording(True)


def current(arrays: Iterable[Array]) -> list[Array]:
    """What these arrays stand for at this moment."""
    lent = session.lent
    return [lent.get(id(array), array) for array in arrays]


def stand_in(arrays: Sequence[Array], stand_ins: Sequence[Array]) -> None:
    """Until the block ends, each array is its stand-in for everyone who holds it: a block, a list or a closure."""
    stand_ins = current(stand_ins)
    change(lent=session.lent | {id(a): s for a, s in zip(arrays, stand_ins, strict=True)})
    cleanup.later(_lend, list(arrays), list(map(private.handle_of, arrays)))
    _lend(arrays, list(map(private.handle_of, stand_ins)))


def _lend(arrays: Sequence[Array], handles: Sequence[Any]) -> None:
    for array, handle in zip(arrays, handles, strict=True):
        private.lend(array, handle)


class untraced(cleanup.Block):
    def __enter__(self) -> None:
        super().__enter__()
        if session.tape:
            change(tape=None)


class recording:
    """Turns recording on or off and leaves the mode alone, which `autograd.record` and `pause` do not.

    If an interrupt skips its end, the call's scope does that work. So a generator must not yield inside it.
    """

    def __init__(self, on: bool) -> None:
        self.on = on

    def __enter__(self) -> None:
        self.before = mx.autograd.set_recording(self.on)

    def __exit__(self, *_: object) -> None:
        mx.autograd.set_recording(self.before)
