"""Cotangents and tangents, matched to the arrays that they belong to."""

from collections.abc import Mapping
from typing import Any

from unigrad import arrays, nests
from unigrad.arguments.inputs import Data, is_number
from unigrad.arguments.models import Models
from unigrad.arguments.selection import Wanted
from unigrad.contract.backend import Array, Arrays, Backend, Gradients
from unigrad.errors import ArgumentError


def match_nest(data: Data, argument: str, vector: Any, like: Any) -> Gradients:
    """`vector`'s leaves for the arrays in `like`, a nest with `None` elsewhere. A `None` given is a zero."""
    backend = data.backend
    all_given, all_expected = _by_path(backend, vector), _by_path(backend, like)
    given, expected = _present(all_given), _present(all_expected)
    if len(all_given) == len(given) == len(expected) == 1:
        all_given = given = dict(zip(expected, given.values(), strict=True))
    if not given or not given.keys() <= all_expected.keys() or not expected.keys() <= all_given.keys():
        raise ArgumentError(
            f"{argument} must be nested like the arrays that it belongs to, {_listed(expected)}, "
            f"got {_listed(given)}. Write None for a part that is zero."
        )
    return [_fitted(data, argument, given[path], x) if path in given else None for path, x in expected.items()]


def match_wanted(data: Data, models: Models, argument: str, vector: Any, wanted: Wanted, like: Arrays) -> Gradients:
    """For inputs a nest like their gradient; for parameters a mapping by name, a flat vector or a JAX nest."""
    if not wanted.slots:
        inputs = wanted.nest(like)
        keys = vector.keys() if isinstance(vector, Mapping) else None
        if keys and keys <= models.positions.keys() and not (isinstance(inputs, Mapping) and keys <= inputs.keys()):
            raise ArgumentError(
                f"Without params, {argument} belongs to the inputs, but it has the parameters' names. "
                "Pass params='*', or those that it is for."
            )
        matched = match_nest(data, argument, vector, inputs)
        by_place = dict(zip((place for place in wanted.places if place is not None), matched, strict=True))
        return [by_place[place] for place in range(len(like))]
    names = [models.slots[i].name for i in wanted.slots]
    return by_name(data, argument, vector, dict(zip(names, like, strict=True)))


def by_name(data: Data, argument: str, vector: Any, like: Mapping[str, Array]) -> Arrays:
    backend = data.backend
    if backend.is_array(vector):
        sizes = [arrays.size(backend, x) for x in like.values()]
        if backend.shape(vector) != (sum(sizes),):
            raise ArgumentError(
                f"As one flat vector, {argument} must have the shape ({sum(sizes)},), got {backend.shape(vector)}."
            )
        start, given = 0, {}
        for (name, x), size in zip(like.items(), sizes, strict=True):
            given[name] = backend.xp.reshape(vector[start : start + size], backend.shape(x))
            start += size
    else:
        given = {".".join(map(str, path)): leaf for path, leaf in _present(_by_path(backend, vector)).items()}
    if given.keys() != like.keys():
        wrong = sorted(given.keys() ^ like.keys())
        raise ArgumentError(
            f"{argument} must be a flat vector or have one entry for each selected parameter, but "
            f"{'has' if wrong[0] in given else 'lacks'} {wrong[0]!r}. Make it agree with params=."
        )
    return [_fitted(data, f"{argument}[{name!r}]", given[name], x) for name, x in like.items()]


def _by_path(backend: Backend, nest: Any) -> dict[tuple[Any, ...], Any]:
    leaves, structure = nests.flatten(nest, backend)
    paths = [()] if structure is nests.LEAF else structure.paths()
    return dict(zip(paths, leaves, strict=True))


def _present(leaves: dict[tuple[Any, ...], Any]) -> dict[tuple[Any, ...], Any]:
    return {path: leaf for path, leaf in leaves.items() if leaf is not None}


def _listed(leaves: Mapping[tuple[Any, ...], Any]) -> str:
    if not leaves:
        return "nothing"
    return "one array" if list(leaves) == [()] else ", ".join(str(list(path)) for path in leaves)


def _fitted(data: Data, argument: str, value: Any, like: Array) -> Array:
    backend = data.backend
    if is_number(value) or type(value) is int:
        value = data.native(value)
    if not backend.is_array(value) or not arrays.same_shape(backend.shape(value), backend.shape(like)):
        raise ArgumentError(
            f"{argument} must have the shape {backend.shape(like)}, got {arrays.describe(backend, value)}. "
            "Reshape it: nothing is broadcast."
        )
    if arrays.is_complex(backend, value) and not arrays.is_complex(backend, like):
        raise ArgumentError(f"{argument} must be real where its array is, got {backend.dtype(value)}.")
    return backend.protect(backend.cast(value, backend.dtype(like)), True)
