"""Dotted names in a Keras model: an explicit `name=`, else the attribute path or the child's index."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from unigrad.contract.module import dotted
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
    given = [member.name if _is_named(member) else None for member in members]
    counts = Counter(given)
    paths: dict[int, list[str]] = {}
    if not by_index and (None in counts or len(counts) < len(given)):
        _find_paths(vars(layer), "", {id(member) for member in members}, paths)
    for index, (name, member) in enumerate(zip(given, members, strict=True)):
        if name is not None and counts[name] == 1:
            yield name, member
        else:
            free = [path for path in paths.get(id(member), ()) if path not in counts]
            for path in free or [str(index)]:
                yield path, member


@functools.lru_cache(maxsize=512)
def _made_up(kind: type) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(private.default_name(kind))}(_\d+)?")


def _is_named(member: Any) -> bool:
    # Keras does not record who chose a name. But a literal, as in `name="embedding"`, is interned.
    name, kind = member.name, member.__class__
    return not _made_up(kind).fullmatch(name) or sys.intern("".join(name)) is name


# Keras's own lists of what a layer holds, and torch's, which keeps sublayers out of `vars`.
_BOOKKEEPING = re.compile(r"_(layers|(non_)?trainable_variables|seed_generators|metrics|self_.*|.*_nodes)")
_TORCH_CHILDREN = "_modules"


def _find_paths(holder: Any, prefix: str, wanted: set[int], paths: dict[int, list[str]]) -> None:
    for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if id(value) in wanted:
            paths.setdefault(id(value), []).append(dotted(prefix, str(key)))
        elif isinstance(value, list | tuple | dict) and value and prefix.count(".") < 8:
            if prefix:
                _find_paths(value, dotted(prefix, str(key)), wanted, paths)
            elif not _BOOKKEEPING.fullmatch(str(key)):
                _find_paths(value, "" if key == _TORCH_CHILDREN else str(key), wanted, paths)
