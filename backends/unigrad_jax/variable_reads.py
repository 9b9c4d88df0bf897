"""Sees which Variable of NNX or Keras an array is read from. Their arrays are shared freely, and do not tell."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from unigrad import cleanup
from unigrad.contract.backend import Array
from unigrad_jax import private

Read = Callable[[Any, Array], Array]
Own = Callable[[Mapping[int, Array]], None]

_lock = cleanup.Lock()
_users: set[object] = set()
# What each attribute was, or `None` where the class had none, and what stands in its place.
_patches: dict[tuple[type, str], tuple[Any, Any]] = {}


def route(read: Read, own: Own) -> None:
    """Until the block ends, a Variable hands out `read(variable, its array)`, and Keras tells `own` of its stand-ins.

    The classes are shared, so both functions must do nothing in a thread that runs no pass.
    """
    user = object()
    cleanup.later(_leave, user)
    with cleanup.Block():
        _lock.hold()
        _users.add(user)
        if nnx := sys.modules.get("flax.nnx"):
            _patch(nnx.Variable, private.NNX_VALUE, lambda slot: _routed(slot.__get__, slot.__set__, read))
        keras = sys.modules.get("keras")
        if keras and keras.backend.backend() == "jax":
            if not (nnx and issubclass(keras.Variable, nnx.Variable)):
                _patch(keras.Variable, private.KERAS_VALUE, lambda _: _routed(_get_keras, _set_keras, read))
            _patch(keras.StatelessScope, "__enter__", lambda enter: _telling(enter, own))


def _patch(kind: type, name: str, make: Callable[[Any], Any]) -> None:
    if (kind, name) not in _patches:
        _patches[kind, name] = vars(kind).get(name), make(vars(kind).get(name))
    original, replacement = _patches[kind, name]
    if vars(kind).get(name) is original:
        setattr(kind, name, replacement)


def _leave(user: object) -> None:
    with cleanup.Block():
        _lock.hold()
        _users.discard(user)
        if _users:
            return
        for (kind, name), (original, replacement) in _patches.items():
            if vars(kind).get(name) is not replacement:  # The user has set it since.
                continue
            if original is None:
                delattr(kind, name)
            else:
                setattr(kind, name, original)
        _patches.clear()


def _routed(get: Callable[[Any], Any], put: Callable[[Any, Any], None], read: Read) -> property:
    return property(lambda variable: read(variable, get(variable)), put)


def _get_keras(variable: Any) -> Any:
    try:
        return vars(variable)[private.KERAS_VALUE]
    except KeyError:
        raise AttributeError(private.KERAS_VALUE) from None


def _set_keras(variable: Any, value: Any) -> None:
    vars(variable)[private.KERAS_VALUE] = value


def _telling(enter: Callable[[Any], Any], own: Own) -> Callable[[Any], Any]:
    def __enter__(scope: Any) -> Any:
        if type(scope).__module__.startswith("unigrad"):  # The Keras adapter's scope, and not a `stateless_call`.
            own(scope.state_mapping)
        return enter(scope)

    return __enter__
