"""The neutral form of a layer.

A backend says only how to view each native array in the neutral layout. A view moves elements and changes none,
so applying it to their indices gives the way back, and it serves for gradients as it does for weights.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

View = Callable[[np.ndarray], np.ndarray]

STATISTICS = ("mean", "variance")
RECURRENT = ("lstm", "gru", "gru with the reset gate first", "rnn")
GATES = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}  # In the order that most libraries stack them.


def same(array: np.ndarray) -> np.ndarray:
    return array


def then(first: View, second: View) -> View:
    return lambda array: second(first(array))


def columns(start: int, stop: int) -> View:
    return lambda array: array[..., start:stop]


def block(index: int, count: int) -> View:
    """One of `count` equal parts of the last axis."""
    return lambda array: np.split(array, count, axis=-1)[index]


def put(array: np.ndarray, view: View, values: np.ndarray | float) -> None:
    """Make `view(array)` hold these values."""
    array.flat[view(np.arange(array.size).reshape(array.shape))] = values


class Piece(NamedTuple):
    source: Any  # A dotted name below the layer, or the native parameter. Once resolved, its slot's position.
    view: View = same
    factor: float = 1.0  # For statistics that are stored scaled.


@dataclass(eq=False)
class Layer:
    """One weighted operation. A native layer may hold several, as attention holds four dense ones."""

    kind: str
    # By role, pieces whose sum is the tensor. The first role gives the shape. Absent pieces are dropped.
    tensors: dict[str, list[Piece]]
    settings: dict[str, Any] = field(default_factory=dict)  # Compared only to name a cause.
    part: str = ""
    input: View | None = same  # From the native layer's first argument; `None` if that is not this one's.
    output: View | None = same  # Likewise from its result.
    channel_axis: int | None = None  # Of a convolution, counted from the end.
    spare: Sequence[Any] = ()  # Parameters that the native layer holds and never reads.
    # The core fills in the rest.
    owner: str = ""  # The native layer's dotted name.
    shape: tuple[int, ...] = ()
    order: int | None = None  # Its place in the forward pass, if known.
    left_out: bool = False  # Whether `mapping` has taken some of its tensors away.
    turn: int | None = None  # Which of the owner's calls this is; `None` for all of them.

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.owner, self.part))) or "(model)"

    @property
    def slots(self) -> set[int]:
        return {piece.source for pieces in self.tensors.values() for piece in pieces}

    @property
    def channels(self) -> tuple[int, int]:
        """Those that a convolution takes, and those that it makes."""
        grouped, whole = self.shape[-2] * self.settings["groups"], self.shape[-1]
        return (grouped, whole) if self.kind == "convolution" else (whole, grouped)

    def read(self, role: str, arrays: Sequence[np.ndarray]) -> np.ndarray:
        parts = [piece.view(arrays[piece.source]) * piece.factor for piece in self.tensors[role]]
        return sum(parts[1:], parts[0])

    def __str__(self) -> str:
        return f"{self.name!r} ({self.kind} {self.shape})"


def by_execution(layer: Layer) -> float:
    """A key for sorting. Layers whose place is not known come last."""
    return np.inf if layer.order is None else layer.order


def kind_of(native: type, kinds: Mapping[Any, str]) -> str | None:
    """Looks a class up in a table whose keys are base classes."""
    return next((kind for base, kind in kinds.items() if issubclass(native, base)), None)


def default(role: str) -> float | None:
    """What a layer without this tensor acts as if it had."""
    return 1.0 if role == "scale" else 0.0 if "bias" in role else None


def dense(weight: Piece, bias: Any, **details: Any) -> Layer:
    """The weight's view is `(in, out)`."""
    return Layer("dense", {"weight": [weight], "bias": [_vector(bias)]}, **details)


def matrix(inputs: int) -> View:
    """Of a kernel whose first axes are the input's, and the rest the output's."""
    return lambda kernel: kernel.reshape(int(np.prod(kernel.shape[:inputs])), -1)


def merged(count: int) -> View:
    """The last axes as one."""
    return lambda array: array.reshape(*array.shape[: array.ndim - count], -1)


def kernel_last(kernel: np.ndarray) -> np.ndarray:
    """`(a, b, *window) -> (*window, b, a)`."""
    return np.moveaxis(kernel, (0, 1), (-1, -2))


def flipped(kernel: np.ndarray) -> np.ndarray:
    return np.flip(kernel, tuple(range(kernel.ndim - 2)))


def convolution(
    weight: Piece, bias: Any, rank: int, channels_last: bool, *, transposed: bool = False,
    stride: Any, dilation: Any, padding: Any, groups: int = 1, **details: Any,
) -> Layer:  # fmt: skip
    """The weight's view is `(*window, in / groups, out)`; if transposed, that of the convolution it transposes."""

    def each(value: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(1 if value is None else value, rank).tolist())

    if isinstance(padding, str):
        padding = padding.lower()
    elif np.ndim(padding) < 2 or all(before == after for before, after in padding):
        padding = each(padding if np.ndim(padding) < 2 else np.array(padding)[:, 0])
    return Layer(
        "transposed convolution" if transposed else "convolution",
        {"weight": [weight], "bias": [_vector(bias)]},
        {"stride": each(stride), "dilation": each(dilation), "padding": padding, "groups": groups},
        channel_axis=-1 if channels_last else -rank - 1,
        **details,
    )


def normalisation(
    kind: str, epsilon: float, scale: Any, bias: Any, mean: Any = None, variance: Any = None, **details: Any
) -> Layer:
    """`kind` is "batch", "layer", "rms" or "group"."""
    roles = {"scale": scale, "bias": bias, "mean": mean, "variance": variance}
    tensors = {role: [_vector(source)] for role, source in roles.items()}
    return Layer(f"{kind} norm", tensors, {"epsilon": epsilon}, **details)


def embedding(table: Any) -> Layer:
    return Layer("embedding", {"weight": [Piece(table)]})


def gates(order: str, source: Any, view: View = same) -> dict[str, Piece]:
    """An array whose view holds one block for each gate along its last axis."""
    return {gate: Piece(source, then(view, block(index, len(order)))) for index, gate in enumerate(order)}


def recurrent(
    kind: str, weight: Mapping[str, Piece], hidden_weight: Mapping[str, Piece],
    bias: Mapping[str, Piece], hidden_bias: Mapping[str, Piece], **details: Any,
) -> Layer:  # fmt: skip
    """One direction of one layer. The gates are "ifgo", "rzn" or "h", and weights are `(in, out)`."""
    tensors: dict[str, list[Piece]] = {}
    for gate in sorted(weight):
        tensors[f"input weight {gate}"], tensors[f"hidden weight {gate}"] = [weight[gate]], [hidden_weight[gate]]
        tensors[f"bias {gate}"] = [bias[gate]] if gate in bias else []
        if gate in hidden_bias:  # Only the sum of two biases counts, except where a GRU's reset gate scales one.
            tensors.setdefault("hidden bias n" if gate == "n" else f"bias {gate}", []).append(hidden_bias[gate])
    return Layer(kind, tensors, **details)


def packed_recurrent(kind: str, names: Sequence[Any], **details: Any) -> Layer:
    """cuDNN's layout: input and hidden weights of shape `(gates * out, in)`, then their two biases."""
    return recurrent(kind, *(gates(GATES[kind], name, np.transpose) for name in names), **details)


def stacked_recurrent(
    kind: str, depth: int, directions: int, names: Callable[[int, int], Sequence[str]]
) -> list[Layer]:
    """A fused layer in cuDNN's layout. It shows the first level's input and the last one's output."""
    return [
        packed_recurrent(
            kind,
            names(level, direction),
            part="" if depth == directions == 1 else f"l{level}{'_reverse' * direction}",
            input=same if level == direction == 0 else None,
            output=block(0, directions) if (level, direction) == (depth - 1, 0) else None,
        )
        for level in range(depth)
        for direction in range(directions)
    ]


def _vector(source: Any) -> Piece:
    return source if isinstance(source, Piece) else Piece(source, np.ravel)
