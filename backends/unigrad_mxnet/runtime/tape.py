"""The list of the operators that ran while something traced.

MXNet has no vectoriser and few second derivatives. Both are built on this list.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from unigrad.errors import Defeated
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.session import current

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
    return op.startswith(("_random_", "_sample_", "_shuffle", "_npi_", "_image_random_", "Dropout", "RNN", "Custom"))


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
        if self.effects:
            raise Defeated(f"the model {self.effects[0]}")
        if self.opaque:
            raise Defeated(f"the model uses {self.opaque[0]}")
        needed, kept = set(map(id, outputs)), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(map(id, node.outputs)):
                needed.update(map(id, node.inputs))
                kept.append(node)
        return kept[::-1]
