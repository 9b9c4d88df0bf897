"""Models as data: layer descriptions, and a forward function that names no framework.

Weights are laid out inputs-first and images channels-last. A kit rearranges them as its framework wants.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

EPSILON = 1e-3
Shape = tuple[int, ...]
LayerWeights = dict[str, np.ndarray]
Weights = dict[str, LayerWeights]


class Layer:
    def shapes(self) -> dict[str, Shape]:
        """The shape of each trainable weight."""
        return {}


@dataclass(frozen=True)
class Weight(Layer):
    """A bare parameter: `m.name` is the array itself."""

    shape: Shape

    def shapes(self) -> dict[str, Shape]:
        return {"value": self.shape}


@dataclass(frozen=True)
class Same(Layer):
    """A second name for an earlier layer."""

    layer: str


@dataclass(frozen=True)
class Dense(Layer):
    inputs: int
    outputs: int
    bias: bool = True

    def shapes(self) -> dict[str, Shape]:
        return {"kernel": (self.inputs, self.outputs)} | ({"bias": (self.outputs,)} if self.bias else {})


@dataclass(frozen=True)
class Conv(Layer):
    inputs: int
    outputs: int
    window: Shape
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    padding: int = 0
    fill: str = "zeros"  # or "reflect" or "circular"

    @property
    def arguments(self) -> tuple[Any, ...]:
        """In the order that torch and Equinox share."""
        return self.inputs, self.outputs, self.window, self.stride, self.padding, self.dilation, self.groups

    def shapes(self) -> dict[str, Shape]:
        return {"kernel": (*self.window, self.inputs // self.groups, self.outputs), "bias": (self.outputs,)}


@dataclass(frozen=True)
class Norm(Layer):
    size: int

    def shapes(self) -> dict[str, Shape]:
        return {"scale": (self.size,), "bias": (self.size,)}


@dataclass(frozen=True)
class LayerNorm(Norm):
    bias: bool = True

    def shapes(self) -> dict[str, Shape]:
        return super().shapes() if self.bias else {"scale": (self.size,)}


@dataclass(frozen=True)
class RMSNorm(Norm):
    def shapes(self) -> dict[str, Shape]:
        return {"scale": (self.size,)}


@dataclass(frozen=True)
class GroupNorm(Norm):
    """On images with two spatial axes."""

    groups: int


@dataclass(frozen=True)
class BatchNorm(Norm):
    """Its running statistics come with the weights, as "mean" and "variance"."""

    images: bool = False


@dataclass(frozen=True)
class Embedding(Layer):
    tokens: int
    size: int
    padding_id: int | None = None
    sparse: bool = False

    def shapes(self) -> dict[str, Shape]:
        return {"table": (self.tokens, self.size)}


@dataclass(frozen=True)
class Attention(Layer):
    """Self-attention over (batch, time, size)."""

    size: int
    heads: int
    causal: bool = False

    def shapes(self) -> dict[str, Shape]:
        kernels: dict[str, Shape] = {part: (self.size, self.size) for part in "qkvo"}
        return kernels | {f"{part}_bias": (self.size,) for part in "qkvo"}


@dataclass(frozen=True)
class Recurrent(Layer):
    """Maps (batch, time, inputs) to every hidden state. Gates: input, forget, cell, output for "lstm";
    reset, update, new for "gru". "spare_bias" is the hidden-side bias that only some frameworks have."""

    cell: str
    inputs: int
    size: int

    def shapes(self) -> dict[str, Shape]:
        gates = self.size * (4 if self.cell == "lstm" else 3)
        return {
            "kernel": (self.inputs, gates),
            "recurrent": (self.size, gates),
            "bias": (gates,),
            "spare_bias": (gates,),
        }


@dataclass(frozen=True)
class Dropout(Layer):
    rate: float


class Scope:
    """The `m` of a forward function: the net's layers by name, then the operators."""

    def __init__(self, net: Net, ops: Any, layer: Callable[[str], Any], table: Callable[[str], Any]) -> None:
        self._net, self._ops, self._layer = net, ops, layer
        self.table = table  # an embedding's own weights, for a tied head

    def __getattr__(self, name: str) -> Any:
        return self._layer(name) if name in self._net.layers else getattr(self._ops, name)


class Net:
    """`Net(lambda m, x: m.tanh(m.fc(x)), fc=Dense(3, 2))`."""

    def __init__(self, forward: Callable[..., Any], **layers: Layer) -> None:
        self.forward = forward
        self.layers = layers

    def spec(self, name: str) -> Layer:
        return self.layers[self.owner(name)]

    def owner(self, name: str) -> str:
        layer = self.layers[name]
        return layer.layer if isinstance(layer, Same) else name

    def slots(self) -> Iterator[tuple[str, str, Shape, slice]]:
        """Each weight's layer, key, shape and place in the flat vector of all weights."""
        start = 0
        for name, layer in self.layers.items():
            for key, shape in layer.shapes().items():
                stop = start + int(np.prod(shape))
                yield name, key, shape, slice(start, stop)
                start = stop

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Flat weights, exact in float32 and all different, so that a value tells which weight it is
        however a framework arranges it. Weights that must act as zero are merely tiny."""
        size = sum(place.stop - place.start for *_, place in self.slots())
        flat = rng.permutation(np.linspace(-0.8, 0.9, size) + rng.uniform(0, 0.5 / max(size, 1), size))
        tiny = (1.0 + np.arange(size)) * 2.0**-70
        for name, key, shape, place in self.slots():
            layer = self.layers[name]
            if key == "scale":
                flat[place] += 2
            elif key == "spare_bias":
                flat[place] = tiny[place]
            elif isinstance(layer, Embedding) and layer.padding_id is not None:
                flat[place].reshape(shape)[layer.padding_id] = tiny[place].reshape(shape)[layer.padding_id]
        return flat.astype(np.float32).astype(np.float64)

    def weights(self, flat: np.ndarray) -> Weights:
        weights: Weights = {name: {} for name in self.layers}
        for name, key, shape, place in self.slots():
            weights[name][key] = flat[place].reshape(shape)
        for name, layer in self.layers.items():
            if isinstance(layer, BatchNorm):
                steps = np.arange(layer.size, dtype=flat.dtype)
                weights[name] |= {"mean": steps / 4 - 0.25, "variance": steps / 2 + 4}
        return weights
