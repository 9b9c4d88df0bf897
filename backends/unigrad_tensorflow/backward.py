"""Puts the rules of `repairs.py` in force, on this thread, for unigrad's own backward passes and no others."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from unigrad import cleanup
from unigrad_tensorflow import missing, patches, private, repairs


class _Thread(threading.local):
    graph: Any = None  # The default graph of the forward pass in progress.
    pulling = False
    sources: Sequence[Any] = ()


_thread = _Thread()


def expect() -> None:
    """Until the block ends, the operations are those of a forward pass that `gradient` will go back through."""
    patches.hold(_WRAPS)
    patches.assign(_thread, "graph", tf.compat.v1.get_default_graph())


def gradient(native: Any, outputs: list[Any], sources: list[Any], cotangents: list[Any]) -> list[Any]:
    """`tape.gradient` or `tf.gradients` under these rules, with dense results."""
    with cleanup.Block():
        private.keep_thread_state()
        patches.hold(_WRAPS)
        patches.assign(_thread, "sources", sources)
        gradients = _pull(native, outputs, sources, cotangents)
    return [tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g for g in gradients]


def _pull(function: Callable[..., Any], *args: Any) -> Any:
    with cleanup.Block():
        patches.assign(_thread, "pulling", True)
        return function(*args)


def _is_pulling() -> bool:
    return _thread.pulling


def _is_in_pass() -> bool:
    return _thread.pulling or _thread.graph is not None


def _lookup(native: Any) -> Any:
    def lookup(registry: Any, name: str) -> Any:
        if not (_thread.pulling and registry is private.GRADIENTS):
            return native(registry, name)
        name = tf.compat.as_str(name)
        own = None if name in repairs.RULES and name not in registry.list() else native(registry, name)
        if private.recomputes(name, own):  # The graph still holds the first computation.
            return lambda op, *cotangents: cotangents
        if own is not None and not private.is_tensorflows(own):
            return own
        return functools.partial(_differentiate, repairs.RULES.get(name), own)

    return lookup


def _differentiate(rule: Any, native: Any, op: Any, *cotangents: Any) -> Any:
    if rule is not None:
        gradients = rule(native, op, *cotangents)
    else:
        gradients = [None] * private.input_count(op) if native is None else native(op, *cotangents)
    missing.require_all(op, cotangents, gradients, _thread.sources)
    return gradients


def _building_backward(native: Any) -> Any:
    """Under a tape, a `tf.function` builds its backward pass before it runs."""
    return lambda *args: _pull(native, *args) if _is_in_pass() else native(*args)


def _without_recomputing(native: Any) -> Any:
    """Run again, a function draws new random numbers, updates its state twice, and has no second derivative."""

    def call(function: Any, args: Any, kwargs: Any) -> Any:
        plain = private.recomputed(function) if _thread.graph is tf.compat.v1.get_default_graph() else None
        return native(function, args, kwargs) if plain is None else plain(*args, **kwargs)

    return call


def _keeps_inputs(op_type: str) -> bool:
    return op_type in repairs.NEED_INPUTS and _is_in_pass()


def _backward_of(op: Any) -> Callable[..., Any]:
    """An operation of one of our backward passes follows our rules also on the caller's tape."""

    def backward(*cotangents: Any) -> Any:
        return private.gradient_of(op, *cotangents)

    def ours(*cotangents: Any) -> Any:
        with cleanup.Block():
            patches.hold(_WRAPS)
            return _pull(backward, *cotangents)

    return ours if _thread.pulling else backward


_WRAPS = [
    *private.gradient_wraps(_lookup, _building_backward, _without_recomputing),
    *private.separate_backward_passes(on_tape=_is_in_pass, in_graph=_is_pulling),
    *private.keeping_inputs(_keeps_inputs, _backward_of),
]
