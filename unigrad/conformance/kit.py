"""What the suite needs from a framework. A kit uses the framework alone, never unigrad's backend."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from .nets import Net, Weights

Function = Callable[..., Any]


class Kit(ABC):
    """A backend's kit module defines a subclass under the name `KIT`."""

    name: ClassVar[str]
    #: Ways to write any net. The first is the plainest.
    flavours: ClassVar[tuple[str, ...]]
    #: Further flavours, which need to build only dense layers.
    wrappers: ClassVar[tuple[str, ...]] = ()
    #: Flavours whose models hold no mutable state.
    immutable: ClassVar[tuple[str, ...]] = ()
    #: Flavours whose model is a `ug.Functional`.
    functional: ClassVar[tuple[str, ...]] = ()
    #: Flavours that fix Python state when they are traced.
    traced: ClassVar[tuple[str, ...]] = ()
    #: Floating and complex dtypes beyond float32 and float64.
    dtypes: ClassVar[tuple[str, ...]] = ("float16",)
    #: Contexts that switch recording off.
    pauses: ClassVar[Mapping[str, Callable[[], AbstractContextManager[Any]]]] = {}
    #: Each takes a function of one array and returns it compiled or wrapped, with the same values.
    transforms: ClassVar[Mapping[str, Callable[[Function], Function]]] = {}
    #: Transforms that differentiate: each returns the gradient function of a function's sum.
    differentiators: ClassVar[Mapping[str, Callable[[Function], Function]]] = {}
    #: Checks that only this framework can meet; each gets a `Trial` and raises if it fails.
    extras: ClassVar[Mapping[str, Function]] = {}
    #: Makes a dense layer with this many outputs that takes its input size from its first call.
    lazy_dense: ClassVar[Callable[[int], Any] | None] = None
    #: `freeze(model, layer name)` marks a layer as not trainable, where the framework has such a mark.
    freeze: ClassVar[Callable[..., None] | None] = None
    #: `train(model)` puts a model in training mode, where models have a mode of their own.
    train: ClassVar[Callable[..., None] | None] = None
    #: `descend(model, grads.tree())` subtracts the gradients as a native optimiser would, and returns the model.
    descend: ClassVar[Callable[..., Any] | None] = None
    #: Whether Keras can run on this framework as a guest, under the same name.
    hosts_keras: ClassVar[bool] = False
    #: The quick run keeps one in so many of a case's quick checks, for frameworks that compile slowly.
    quick_stride: ClassVar[int] = 1
    #: True where a direct call compiles each operator. The quick run then prepares the larger cases.
    prepared_is_quicker: ClassVar[bool] = False
    scalar_shape: ClassVar[tuple[int, ...]] = ()

    #: The operators of `reference.OPS`, `without_grad(function, x)` and `argmax` (as floats).
    #: The two kinds of checkpoint are optional.
    ops: ClassVar[Any]

    def __init__(self, flavour: str, device: str | None = None) -> None:
        self.flavour = flavour
        self.device = device or self.devices()[0]

    @staticmethod
    @abstractmethod
    def devices() -> list[str]:
        """The devices that can compute, as "cpu:0" or "gpu:1", the default first."""

    @staticmethod  # noqa: B027  (optional)
    def add_second_cpu() -> None:
        """Give the framework a second CPU device for the placement checks, if it is not too late."""

    @abstractmethod
    def array(self, values: np.ndarray, dtype: str | None = None) -> Any:
        """A native copy on this kit's device."""

    @abstractmethod
    def numpy(self, array: Any) -> np.ndarray:
        """A NumPy copy."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[str, str] | None:
        """The dtype and device of a dense native array; None for anything else."""

    @abstractmethod
    def build(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> Any:
        """The native model, in inference mode."""

    @abstractmethod
    def state(self, model: Any) -> dict[str, Any]:
        """Copies of all that a call must leave alone in the model, and the framework's global settings."""

    @abstractmethod
    def weight(self, model: Any, name: str) -> Any:
        """A bare parameter, as the user's own code would read it."""

    @abstractmethod
    def native_grad(self, function: Function, x: Any) -> Any:
        """The gradient of `function(x)`'s sum, by the framework's everyday backward pass."""

    def history(self, array: Any) -> Any:
        """Something true if the array takes part in native autograd."""
        return None

    def precision(self, dtype: str) -> AbstractContextManager[Any]:
        """A context in which the framework has arrays of this dtype, and multiplies them in full, without TF32."""
        return nullcontext()
