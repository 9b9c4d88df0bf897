"""Every private TensorFlow API that unigrad uses, and why."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import record
from tensorflow.python.framework import op_callbacks, ops


def recording() -> bool:
    """Whether a tape or a forward accumulator is active, which no public function tells."""
    return record.could_possibly_record()


def wrap_gradient(op_type: str, wrap: Callable[[Any], Any]) -> None:
    """Replace an operation's gradient function by `wrap` of it. The public override is for graphs only."""
    entry = ops._gradient_registry._registry[op_type]
    entry["type"] = wrap(entry["type"])


def skipped_inputs(op: Any) -> Any:
    """The positions of the inputs whose gradients the tape will throw away."""
    return getattr(op, "skip_input_indices", None) or ()


def spare_from_autograph(*packages: str) -> None:
    """Inside a user's `tf.function`, AutoGraph would rewrite every function of ours that a call reaches."""
    rules = tuple(autograph_config.DoNotConvert(package) for package in packages)
    autograph_config.CONVERSION_RULES = rules + tuple(autograph_config.CONVERSION_RULES)


def with_autograph(function: Any) -> Any:
    """A user's function as their own `tf.function` would have rewritten it, had it called it itself."""
    if tf.executing_eagerly():
        return function
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def inner_nodes(graph: Any) -> Iterator[Any]:
    """The nodes in a graph's loops, branches and functions. The public way copies all its constants."""
    for function in graph._functions.values():
        yield from function.cached_definition.node_def


def is_bookkeeping(attribute: str) -> bool:
    """Whether a `tf.Module` keeps this attribute for checkpoints, where it lists all the others again."""
    return attribute.startswith("_self_")


def call(function: Any, tensors: list[Any]) -> list[Any]:
    """A concrete function on tensors known to fit. Checking them takes longer than a small step."""
    return function._call_flat(tensors, function.captured_inputs)


@contextmanager
def on_each_operation(callback: Callable[..., None]) -> Iterator[None]:
    """`callback(type, inputs, attrs, outputs, ...)` after this thread's operations. Eager ones leave no graph."""
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


EAGER_COPY = "_copy"  # The method behind an eager `identity` and `stop_gradient`, which no callback sees.
