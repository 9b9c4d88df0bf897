"""What the layers of Keras 2 and 3 have in common: names, flags and inputs. It imports no framework."""

import functools
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from unigrad.contract.module import dotted
from unigrad.errors import ArgumentError

# Keras's own lists of what a layer holds, and torch's, which keeps sublayers out of `vars`.
_BOOKKEEPING = re.compile(
    r"_(layers|(non_)?trainable_(variables|weights)|seed_generators|metrics|self_.*|.*_nodes|(in|out)put_(lay|coord).*)"
)
_TORCH_CHILDREN = "_modules"


def member_names(layer: Any, members: list[Any], given: list[str | None], by_index: bool) -> Iterator[tuple[str, Any]]:
    """Names for a layer's own members, no two alike: the given one, else the attribute path or the index."""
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


def _find_paths(holder: Any, prefix: str, wanted: set[int], paths: dict[int, list[str]]) -> None:
    for key, value in holder.items() if isinstance(holder, Mapping) else enumerate(holder):
        if id(value) in wanted:
            paths.setdefault(id(value), []).append(dotted(prefix, str(key)))
        elif isinstance(value, list | tuple | dict) and value and prefix.count(".") < 8:
            if prefix:
                _find_paths(value, dotted(prefix, str(key)), wanted, paths)
            elif not _BOOKKEEPING.fullmatch(str(key)):
                _find_paths(value, "" if key == _TORCH_CHILDREN else str(key), wanted, paths)


def given_name(member: Any, default_name: Callable[[type], str]) -> str | None:
    """Keras does not record who chose a name. But a literal, as in `name="embedding"`, is interned."""
    name = member.name
    made_up = _made_up(member.__class__, default_name).fullmatch(name) and sys.intern("".join(name)) is not name
    return None if made_up else name


@functools.lru_cache(maxsize=512)
def _made_up(kind: type, default_name: Callable[[type], str]) -> re.Pattern[str]:
    return re.compile(rf"{re.escape(default_name(kind))}(_\d+)?")


def is_users(layer: Any) -> bool:
    """Only such a layer may initialise itself from its first batch."""
    return not type(layer).__module__.startswith(("keras.", "tf_keras.", "tensorflow."))


def has_new_flag(before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Whether a pass has changed a plain attribute of the user's."""
    return any(
        isinstance(value, int | float | str | None) and key not in ("built", "_called", "_parent_path")
        for key, value in now.items()
        if value is not before.get(key)
    )


def initialised_in_a_trace(layer: Any) -> ArgumentError:
    return ArgumentError(
        f"A layer that sets its weights from its first batch needs values, but {type(layer).__name__} was built inside "
        "your tf.function. Call the model once first."
    )


def packed(
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    parameters: Mapping[str, Any],
    takes_list: bool,
    inputs: Collection[str],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Where `call` takes its inputs as one argument, several go to it as one list or one dict.

    `parameters` are those of `call`, and `inputs` the names of a functional model's.
    """
    first, *others = parameters.values()
    has_one = first.kind is not first.VAR_POSITIONAL and all(
        other.name == "training" or other.kind in (other.VAR_KEYWORD, other.KEYWORD_ONLY) for other in others[:1]
    )
    if len(args) > 1 and (takes_list or has_one):
        return (list(args),), {}
    unfilled = first.name not in kwargs and first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty
    if kwargs and (first.name in inputs or unfilled):
        options: dict[str, Any] = {
            key: kwargs[key] for key in ("training", "mask") if key in kwargs and key not in inputs
        }
        return ({key: value for key, value in kwargs.items() if key not in options},), options
    return args, kwargs
