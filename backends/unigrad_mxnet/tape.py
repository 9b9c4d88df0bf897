"""Runs operators, and lists them while something traces.

MXNet has no vectoriser and few second derivatives. Both are built on this list.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from unigrad.errors import Defeated
from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx

Attrs = dict[str, Any]
Shape = tuple[int, ...]


def attribute(attrs: Attrs, name: str, default: Any = None) -> Any:
    """As a Python value, whether a caller passed it or a symbol stored it as text."""
    value = attrs.get(name, default)
    if isinstance(value, str):
        try:
            return ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        except (ValueError, SyntaxError):
            return value
    return value


def draws(op: str) -> bool:
    """Whether the operator may draw random numbers."""
    return op.startswith(("_random_", "_sample_", "_shuffle", "_npi_", "Dropout", "RNN", "Custom"))


@dataclass(eq=False, slots=True)
class Node:
    """One operator call. Arrays are told apart by identity."""

    op: str
    inputs: list[Array]
    attrs: Attrs
    outputs: list[Array]
    recorded: bool

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.attrs, name, default)

    @property
    def random(self) -> bool:
        return draws(self.op) and (self.op != "RNN" or self.get("p", 0) > 0)


@dataclass
class Tape:
    nodes: list[Node] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    effects: list[str] = field(default_factory=list)  # What a replay would not repeat.
    opaque: list[str] = field(default_factory=list)  # What computed arrays out of the tape's sight.

    def add(self, op: str, inputs: Sequence[Array], attrs: Attrs, outputs: list[Array], recorded: bool) -> None:
        inputs = current(inputs)
        self.nodes.append(Node(op, inputs, attrs, list(outputs), recorded))
        self.seen.update(map(id, inputs), map(id, outputs))
        if any(isinstance(array, mx.np.ndarray) for array in outputs):
            self.opaque.append("an mx.np array")


@dataclass
class Trace:
    """The part of the tape that one function wrote."""

    nodes: list[Node] = field(default_factory=list)
    effects: list[str] = field(default_factory=list)
    opaque: list[str] = field(default_factory=list)

    def replayable(self, outputs: Iterable[Array]) -> list[Node]:
        """The nodes that the outputs need."""
        for reason in (*self.effects, *(f"uses {what}" for what in self.opaque)):
            raise Defeated(f"the model {reason}")
        needed, kept = set(map(id, outputs)), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(map(id, node.outputs)):
                needed.update(map(id, node.inputs))
                kept.append(node)
        return kept[::-1]


@dataclass
class Session:
    """The state of the call in progress. One thread at a time has it."""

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
