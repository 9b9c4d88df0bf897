"""What every gradient call shares on its way in: the common keywords, and the refusal of any other."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypedDict, TypeVar

from unigrad import cleanup, registry
from unigrad.errors import ArgumentTypeError
from unigrad.rollback import FirstWrite

P = ParamSpec("P")
T = TypeVar("T")

KEYWORDS: dict[Callable[..., Any], frozenset[str]] = {}  # Of each public call.


class Options(TypedDict, total=False):
    """The keywords that every call takes."""

    training: bool | None
    update_state: bool
    with_value: bool
    create_graph: bool
    backend: str | None


def public(op: Callable[P, Any]) -> Callable[P, Any]:
    keywords = frozenset({*inspect.signature(op).parameters, *Options.__annotations__} - {"options"})
    protected = entry_point(op)

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        check_keywords(op.__name__, kwargs, keywords)
        return shielded(protected)(*args, **kwargs)

    KEYWORDS[call] = keywords
    return call


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """For what runs a user's model: it is safe to interrupt, and starts again once a layer has initialised itself."""
    protected = cleanup.protected(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            with contextlib.suppress(FirstWrite):
                return protected(*args, **kwargs)

    return call


def shielded(op: Callable[P, Any]) -> Callable[P, Any]:
    """Keeps a running compiler that reads Python code, as `torch.compile` does, out of a call."""
    for shield in registry.shields():
        op = shield(op)
    return op


def check_keywords(call: str, given: Iterable[str], known: frozenset[str]) -> None:
    for name in given:
        if name not in known:
            raise ArgumentTypeError(f"{call} takes the keywords {', '.join(sorted(known))}, got {name!r}.")
