"""The `layers` and `output` arguments: named layers' outputs, caught as the model runs."""

from collections.abc import Sequence
from typing import Any

from unigrad import arrays, nests
from unigrad.arguments.models import Models
from unigrad.contract.backend import Arrays, Watch
from unigrad.errors import ArgumentError, ArgumentTypeError, no_match


class LayerCapture:
    """A `LayerHook` for one pass. With `watch`, floating outputs go through it in the order of `caught`."""

    def __init__(self, models: Models, names: Sequence[str], watch: Watch | None = None) -> None:
        if not names or not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(f"Layers are chosen by their dotted names, got {names!r}.")
        self._models, self._names, self._watch = models, names, watch
        self._ran: set[str] = set()
        self.caught: dict[str, Any] = {}

    def __call__(self, name: str, layer: Any, args: tuple[Any, ...], output: Any) -> Any:
        self._ran.add(name)
        if name not in self._names:
            return output
        if name in self.caught:
            raise ArgumentError(
                f"A chosen layer must run once, but {name!r} ran twice. Choose a layer around it, "
                "or give each use a layer of its own."
            )
        backend = self._models.backend
        if self._watch:
            watch = self._watch
            output = nests.map_arrays(
                backend, lambda outs: [watch(x) if arrays.is_inexact(backend, x) else x for x in outs], output
            )
        self.caught[name] = output

        def copies(outputs: Arrays) -> Arrays:
            return [backend.protect(x, True) for x in outputs]

        return nests.map_arrays(backend, copies, output)  # The model may write to what it goes on with.

    def activations(self) -> dict[str, Any]:
        for name in self._names:
            if name in self.caught:
                continue
            layers = self._models.layers()
            if name in layers:
                raise ArgumentError(f"A chosen layer must run, but the model did not call {name!r}. Choose another.")
            raise no_match("layer", name, {*layers, *self._ran})
        return self.caught
