"""What to differentiate: `wrt` among the inputs, `params` among the parameters."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from unigrad import arrays, nests
from unigrad.arguments.inputs import Data, is_number
from unigrad.arguments.models import Models, adapt
from unigrad.contract.backend import Array, Arrays
from unigrad.errors import ArgumentError, ArgumentTypeError, disconnected, no_match


class Wanted(NamedTuple):
    """Positions among the data's leaves and the model's slots. It is hashable."""

    leaves: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    # Each of these must be reached: its description, and its members' places in `leaves + slots`.
    required: tuple[tuple[str, tuple[int, ...]], ...] = ()
    # For inputs, the result's nest, and each of its leaves' place in `leaves`.
    structure: nests.Structure = nests.LEAF
    places: tuple[int | None, ...] = ()

    def nest(self, values: list[Any]) -> Any:
        return self.structure.unflatten([None if place is None else values[place] for place in self.places])


def select_inputs(data: Data, wrt: Any) -> Wanted:
    """Python floats among the chosen inputs become arrays."""
    if wrt is None:
        groups, structure = {"the inputs": list(range(data.inputs.stop))}, data.inputs.structure
        order = groups["the inputs"]
    else:
        groups, order, structure = _named_inputs(data, wrt)
    for i in order:
        if is_number(data.leaves[i]):
            data.leaves[i] = data.native(data.leaves[i])
    leaves = tuple(i for i in dict.fromkeys(order) if arrays.is_inexact(data.backend, data.leaves[i]))
    places = {leaf: place for place, leaf in enumerate(leaves)}
    required = tuple((asked, tuple(places[i] for i in group if i in places)) for asked, group in groups.items())
    for asked, members in required:
        if not members:
            got = " and ".join(arrays.describe(data.backend, data.leaves[i]) for i in groups[asked][:3]) or "nothing"
            fix = "Pass a floating array, or for tokens take ug.layer_grad at the embedding."
            raise disconnected(asked, f"only floating values have gradients, and it got {got}", fix)
    return Wanted(leaves, (), required, structure, tuple(map(places.get, order)))


def _named_inputs(data: Data, wrt: Any) -> tuple[dict[str, list[int]], list[int], nests.Structure]:
    args, kwargs = data.arguments(data.leaves)
    named: Mapping[Any, Any] = kwargs if kwargs else {i: arg for i, arg in enumerate(args)}
    paths = data.inputs.structure.paths()
    spread = isinstance(data.inputs.nest(data.leaves), tuple | dict)
    several = isinstance(wrt, list | tuple)
    groups, order, chosen = {}, [], []
    for given in wrt if several else [wrt]:
        key = given + len(args) if type(given) is int and -len(args) <= given < 0 else given
        if isinstance(key, bool) or not isinstance(key, int | str) or key not in named:
            raise ArgumentError(f"wrt must be among the inputs' positions or keys {list(named)}, got {given!r}.")
        heads = list(dict.fromkeys(path[0] for path in paths)) if spread and args else []
        head = heads[int(key)] if heads and isinstance(heads[0], str) else key  # A named tuple's field.
        groups[f"input {given!r}"] = [i for i, path in enumerate(paths) if not spread or path[0] == head]
        order += groups[f"input {given!r}"]
        chosen.append(named[key])
    if not chosen:
        raise ArgumentError("wrt must name at least one input, got an empty list. Leave it out for all of them.")
    return groups, order, nests.flatten(tuple(chosen) if several else chosen[0], data.backend)[1]


def select_params(models: Models, params: Any) -> Wanted:
    if params is None:
        slots = tuple(i for i, slot in enumerate(models.slots) if slot.role == "weight")
        if not slots:
            frozen = any(slot.role == "frozen" for slot in models.slots)
            fix = (
                "All are frozen: params='*' selects them even so."
                if frozen
                else "For a function, pass its weights or modules in: ug.Functional(fn, params)."
            )
            raise ArgumentError(f"The model must have trainable parameters, but has none. {fix}")
    else:
        slots = tuple(sorted(_matches(models, params)))
    return Wanted((), slots, (("the selected parameters", tuple(range(len(slots)))),))


def select(data: Data, models: Models, wrt: Any, params: Any) -> Wanted:
    """The parameters if `params` is given, else the inputs."""
    if wrt is not None and params is not None:
        raise ArgumentError(f"Give wrt or params, not both; got wrt={wrt!r} with params. Make two calls.")
    return select_inputs(data, wrt) if params is None else select_params(models, params)


def matches_name(name: str, pattern: str) -> bool:
    """A name, a module's name, or a glob for either."""
    return name == pattern or name.startswith(f"{pattern}.") or any(
        fnmatch.fnmatchcase(name, glob) for glob in (pattern, f"{pattern}.*")
    )  # fmt: skip


def _matches(models: Models, item: Any) -> set[int]:
    names = {name: i for name, i in models.positions.items() if models.slots[i].role in ("weight", "frozen")}
    backend = models.backend
    if isinstance(item, str):
        found = {i for name, i in names.items() if matches_name(name, item)}
        if not found:
            raise no_match("parameter", item, names)
        return found
    module = adapt(backend, item, None)
    if module or backend.is_array(item):
        origins = {id(slot.origin) for slot in module.slots} if module else {id(item)}
        values = models.read()
        found = {i for i in names.values() if id(models.slots[i].origin) in origins or values[i] is item}
        if found and not module and backend.is_argument(item):
            _refuse_stand_in(models, item, [values[i] for i in names.values()], models.slots[min(found)].name)
    elif callable(item):
        found = {i for name, i in names.items() if item(name)}
    elif isinstance(item, Iterable):
        found = {i for member in item for i in _matches(models, member)}
    else:
        raise ArgumentTypeError(
            "params takes a name, a glob, a parameter, a submodule, a predicate or a list of these, "
            f"got {arrays.describe(backend, item)}."
        )
    if not found:
        raise ArgumentError(
            f"params must select a parameter of this model, but {arrays.describe(backend, item)} selects none. "
            f"The names begin {', '.join(map(repr, list(names)[:5]))}."
        )
    return found


def _refuse_stand_in(models: Models, item: Array, parameters: Arrays, name: str) -> None:
    """The trace would serve any parameter of this shape, and compute with it in the place of this one."""
    backend = models.backend
    alike = (p for p in parameters if (backend.shape(p), p.dtype) == (backend.shape(item), item.dtype))
    if not all(map(backend.is_argument, alike)):
        raise ArgumentError(
            f"params must name the same parameter on every run of a trace, but {name!r} is an argument of your "
            f"compiled function, which will not trace again for another. Pass its name instead: params={name!r}."
        )
