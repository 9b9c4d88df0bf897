"""Which backend a call belongs to."""

import inspect
from typing import Any

from unigrad import nests, registry
from unigrad.arguments.inputs import BatchAxis
from unigrad.arguments.models import holder
from unigrad.contract.backend import Backend
from unigrad.errors import ArgumentError, ArgumentTypeError


def choose_backend(named: str | None, model: Any, *data: Any) -> Backend:
    claims = {} if named is None else {registry.get(named).name: f"backend={named!r}"}
    for role, nest in (("the model", holder(model)), *(("an array", nest) for nest in data)):
        for name in _owners(nest):
            claims.setdefault(name, role)
    if len(claims) > 1:
        found = " and ".join(f"{role} is for {name}" for name, role in claims.items())
        raise ArgumentTypeError(
            f"One call uses one framework, but {found}. Pass arrays of the model's framework, or NumPy arrays."
        )
    candidates = list(claims) or _mentioned(getattr(model, "fn", model)) or registry.imported()
    if len(candidates) != 1:
        raise ArgumentError(
            "A call needs a framework, but the model is a plain function and no array names one. "
            f"Pass backend= (one of {', '.join(map(repr, registry.plugins()))}), or native arrays."
        )
    return registry.get(candidates[0])


def _mentioned(function: Any) -> list[str]:
    """The backends of the models, arrays and modules that a plain function refers to."""
    if not inspect.isfunction(function):
        return []
    try:
        scope = inspect.getclosurevars(function)
    except ValueError:  # It closes over a name that has no value yet.
        return []
    values = [*scope.nonlocals.values(), *scope.globals.values()]
    packages = {value.__name__.partition(".")[0] for value in values if inspect.ismodule(value)}
    names = {name for name, plugin in registry.plugins().items() if packages.intersection(plugin.packages)}
    return list(names | set(filter(None, map(registry.owner, values))))


def _owners(nest: Any) -> list[str]:
    if nest is None:
        return []
    if name := registry.owner(nest):
        return [name]
    names: list[str] = []
    for leaf in nests.flatten(nest, None, _is_owned)[0]:
        names += _owners(leaf.value) if isinstance(leaf, BatchAxis) else filter(None, [registry.owner(leaf)])
    return names


def _is_owned(value: Any) -> bool:
    return registry.owner(value) is not None
