"""Dotted names in a Keras model: an explicit `name=`, else the attribute path or the child's index."""

from collections.abc import Iterator
from typing import Any

import keras

from unigrad.contract.module import dotted
from unigrad_tensorflow import layers
from unigrad_tensorflow.keras import private


def walk(layer: Any, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The layer and all below it, parents first. A shared layer comes once for each of its names."""
    yield prefix, layer
    above = (*above, id(layer))
    children = [
        child
        for child in private.children(layer)
        if id(child) not in above and not isinstance(child, keras.layers.InputLayer)
    ]
    if children:
        for name, child in member_names(layer, children, by_index=is_graph(layer)):
            yield from walk(child, dotted(prefix, name), above)


def is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def member_names(layer: Any, members: list[Any], by_index: bool = False) -> Iterator[tuple[str, Any]]:
    """Names for a layer's own sublayers, variables or seed generators, no two alike."""
    given = [layers.given_name(member, private.default_name) for member in members]
    return layers.member_names(layer, members, given, by_index)
