"""Reading and setting parameters by name, and the array namespace."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from unigrad import cleanup, nests, registry
from unigrad.arguments.dispatch import choose_backend
from unigrad.arguments.inputs import Data
from unigrad.arguments.models import Models, holder
from unigrad.arguments.selection import select_params
from unigrad.arguments.vectors import by_name
from unigrad.errors import ArgumentError, ArgumentTypeError, no_match
from unigrad.grads import Grads, Source


@cleanup.protected
def parameters(model: Any, *, params: Any = None, backend: str | None = None) -> Grads:
    """Name -> array, as a `Grads`. Later changes to the model leave the arrays alone."""
    chosen = choose_backend(backend, model)
    with chosen.scope(False):
        models = _built(Models(chosen, model))
        values = models.read()
        slots = _selected(models, params)
        entries = ((models.slots[i].name, chosen.snapshot(values[i])) for i in slots)
        return chosen.wrap_grads(Grads(entries, Source(models)))


@cleanup.protected
def assign(model: Any, values: Any, *, params: Any = None, backend: str | None = None) -> Any:
    """Set parameters from a mapping by name, or those of `params` from a flat vector.

    Returns the model, or a new one where models are immutable. A wrong entry leaves all of them unchanged.
    """
    chosen = choose_backend(backend, model, values)
    with chosen.scope(False):
        models = _built(Models(chosen, model))
        current, data = models.read(), Data(chosen, None, None, values)
        if isinstance(values, Mapping):
            names = [".".join(map(str, path)) for path in data.vector.structure.paths()]
            for name in names:
                if name not in models.positions:
                    raise no_match("parameter", name, models.positions)
        else:
            names = [models.slots[i].name for i in _selected(models, params)]
        like = {name: current[models.positions[name]] for name in names}
        with chosen.scope(data.choose_dtype(list(like.values()))):
            data.convert(graph=False, keep_dtypes=isinstance(values, Mapping))
            new = by_name(data, "values", data.vector.nest(data.leaves), like)
            return models.write({models.positions[name]: value for name, value in zip(names, new, strict=True)})


def namespace(x: Any) -> Any:
    """A subset of the array API standard for the framework of `x`: an array, a nest of arrays or a model."""
    leaves = nests.flatten(holder(x), None, lambda value: bool(registry.owner(value)))[0]
    if any(map(registry.owner, leaves)):
        return choose_backend(None, x).xp
    if not any(isinstance(leaf, np.ndarray | np.generic | float) for leaf in leaves):
        raise ArgumentTypeError(f"namespace takes an array or a model, got a value of type {type(x).__name__}.")
    from array_api_compat import numpy as host  # Slow to import.

    return host


def _selected(models: Models, params: Any) -> tuple[int, ...]:
    if params is None:
        return tuple(i for i, slot in enumerate(models.slots) if slot.role == "weight")
    return select_params(models, params).slots


def _built(models: Models) -> Models:
    if not models.slots and any(module.unbuilt for module in models.modules):
        raise ArgumentError("The model must have its weights, but it is not built yet. Call it once on an input.")
    return models
