"""A framework's model, as the core sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

Array = Any

# `(name, layer, positional arguments, output) -> output`, after each call of a layer below the model.
LayerHook = Callable[[str, Any, tuple[Any, ...], Any], Any]


def dotted(prefix: str, name: object) -> str:
    """A name below `prefix`. Either may be empty."""
    return f"{prefix}.{name}" if prefix and name != "" else prefix or str(name)


class Slot(NamedTuple):
    """One array that a model holds. A tied one has a slot for each of its names."""

    name: str  # The dotted path.
    role: Literal["weight", "frozen", "state", "random"]
    origin: Any  # The native parameter object: what users select by, and what makes two slots tied.


class Run(NamedTuple):
    """How one forward pass is to go."""

    training: bool | None = None
    # For a per-sample pass, the sample's index as an integer array of shape (1,). Random slots must then give
    # each index its own draws, and a layer that uses batch statistics must raise `errors.batch_statistics`.
    sample: Array | None = None
    on_layer: LayerHook | None = None
    keeps_state: bool = False  # If not, `Running.state` may leave out all but random slots.
    hooks_model: bool = False  # Whether `on_layer` also gets the model's own calls, under the name "".

    def hooks(self, name: str) -> bool:
        return self.on_layer is not None and (self.hooks_model or bool(name))


class Running(NamedTuple):
    model: Any  # What to call, or to hand to a `Functional`'s function.
    # Asked after the pass, still inside `running`: the new values of state and random slots, by position.
    state: Callable[[], Mapping[int, Array]] = dict


class Module(ABC):
    """Made for each direct call, so it must be cheap; a prepared call keeps it."""

    slots: list[Slot]
    ran = True  # For `adapt_function`: whether the last pass met a layer whose mode could be set.
    mutable = True  # Whether `write` changes the model itself.
    unbuilt_dtype = "float32"  # That of the weights which an unbuilt model will make.
    unbuilt = False  # If true, the core runs one pass and adapts the model again. Slots without values are left out.

    @abstractmethod
    def read(self) -> list[Array]:
        """Each slot's current array, not copied."""

    @abstractmethod
    def write(self, values: Mapping[int, Array]) -> Any:
        """Set slots by position, and return the model. Arrays that were read earlier keep their values."""

    @abstractmethod
    def layers(self) -> Mapping[str, Any]:
        """Every layer below the model, by dotted path."""

    @abstractmethod
    def running(self, arrays: list[Array], run: Run) -> AbstractContextManager[Running]:
        """The model with one array for each slot, often its own. Whatever the pass does, the model is unchanged."""

    def guard(self, training: bool | None) -> AbstractContextManager[Any]:
        """Held around all passes of a call, for models that run again in the backward pass."""
        return nullcontext()

    def attributes(self) -> list[dict[str, Any]]:
        """The layers' own dicts of plain attributes, which are put back with the weights."""
        return []

    def taken_back(self) -> Mapping[int, Array]:
        """What the last pass wrote and `running` has put back, by the id of the slot's origin. Needs `attributes`."""
        return {}

    def flagged(self) -> list[int]:
        """The slots that the last pass changed along with a plain attribute of their layer, such as a flag."""
        return []

    def modes(self) -> Hashable:
        """What a prepared call must trace again for, besides shapes: modes, and which weights are frozen."""
        return None

    def holders(self) -> Iterable[tuple[Any, Collection[Any]]]:
        """The model's own dicts and lists that hold its layers and parameters, each with the keys of those.

        A prepared call adapts the model again once one of them changes its size or holds something else there.
        """
        return ()

    def static(self) -> Hashable:
        """On an immutable backend, all of the model but its arrays: equal for models that one trace can serve."""
        return self

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return model(*args, **kwargs)

    def gradient_tree(self, gradients: list[Array | None]) -> Any:
        """One gradient for each slot (`None` for state), nested as the optimiser expects.

        `NotImplemented` stands for `(gradient, parameter)` pairs.
        """
        return NotImplemented
