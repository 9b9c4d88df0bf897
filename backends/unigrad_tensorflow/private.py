"""Every private TensorFlow API that unigrad uses, and why."""

from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import record
from tensorflow.python.framework import ops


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
    """Inside a user's `tf.function`, AutoGraph would rewrite every function of unigrad that a call reaches."""
    rules = tuple(autograph_config.DoNotConvert(package) for package in packages)
    autograph_config.CONVERSION_RULES = rules + tuple(autograph_config.CONVERSION_RULES)


def inner_nodes(graph: Any) -> Iterator[Any]:
    """The nodes of the loops, branches and functions that a graph calls. The public way copies all constants."""
    for function in graph._functions.values():
        yield from function.cached_definition.node_def


def is_bookkeeping(attribute: str) -> bool:
    """Whether a `tf.Module` keeps this attribute for checkpoints, where it lists all the others again."""
    return attribute.startswith("_self_")


def restore(variable: Any, value: Any) -> None:
    """`assign` on this replica's copy alone: a strategy would gather the value from all replicas, or refuse."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


def call(function: Any, tensors: list[Any]) -> list[Any]:
    """A concrete function on tensors known to fit. The public call checks them for longer than a small step takes."""
    return function._call_flat(tensors, function.captured_inputs)
