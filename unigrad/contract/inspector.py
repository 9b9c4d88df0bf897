"""What `copy_weights`, `compare`, `explain` and `check_grad` ask of a backend. All of it is optional."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from unigrad.contract.backend import Array, Arrays

if TYPE_CHECKING:
    from unigrad.diagnosis.flow import Flow
    from unigrad.porting.form import Layer


class Describer:
    """A model library's layers. A guest has its own, as `describer` in its submodule `describe`."""

    def describe(self, layer: Any, nest: Any) -> list[Layer]:
        """The layer in the neutral form; nothing for a container or an unknown one. `nest` holds the whole model."""
        return []

    def fused_activation(self, layer: Any) -> tuple[Any, str] | None:
        """An object and its attribute, a function, that the layer hands its result to before returning it."""
        return None

    def input_shape(self, model: Any) -> tuple[int | None, ...] | None:
        """That of the model's one input, if the model knows it."""
        return None


class Inspector(Describer):
    """A framework's forward pass, seen from inside. `Plugin.inspector` names the class."""

    libraries: tuple[str, ...] = ()  # The top-level modules whose lines are not the user's.

    def eagerly(self) -> AbstractContextManager[Any]:
        """Held around a pass whose layers are to be seen."""
        return nullcontext()

    def level(self) -> Hashable:
        """An array can be taken out of a pass only while this is what it was at the start."""
        return None

    def unmapped(self, level: Hashable, hook: Callable[[Any, Any], Any], args: Any, output: Any) -> Any:
        """`hook(args, output)` on whole batches, from inside a vectoriser that began after `level`."""
        return hook(args, output)

    def stop_gradient(self, array: Array) -> Array | None:
        return None

    def following(self, flow: Flow) -> AbstractContextManager[Any]:
        """Tells `flow` of each operation."""
        return nullcontext()

    def aliases(self, array: Array) -> list[Any]:
        """The objects by which operations take this array."""
        return [array]

    def substituting(self, variables: Arrays, values: Arrays) -> AbstractContextManager[Arrays]:
        """Makes closures read these values too. Gives the arrays to run the model with."""
        return nullcontext(values)
