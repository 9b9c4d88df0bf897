"""Tracing and vectorising, kept from the cases in which a graph does not do what the Python did."""

import logging
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated
from unigrad_tensorflow import private

# Tracing and vectorising costs about as much as this many eager gradients, or this many backward passes alone.
SAMPLES_WORTH_A_TRACE, ROWS_WORTH_A_TRACE = 24, 48

WRITES = re.compile(r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign).*")
RANDOM = re.compile(r"Random.*|(Parameterized)?TruncatedNormal|Multinomial")
PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?")

_thread = threading.local()


def trace(fn: Callable[..., Any], *specs: Any, **options: Any) -> Any:
    """`fn` as a concrete function, outside every cache of TensorFlow's."""

    def attempt(seed: int | None) -> Any:
        def body(*args: Any) -> Any:
            if seed is not None:
                tf.compat.v1.get_default_graph().seed = seed
            with tf.variable_creator_scope(_create_outside):
                return fn(*args)

        return tf.function(body, autograph=False, **options).get_concrete_function(*specs)

    function = attempt(None)
    if function.graph.seed is None or not tf.executing_eagerly():
        return function
    # After `tf.random.set_seed`, every new graph would start on the same draws.
    if any(RANDOM.fullmatch(op.type) for op in function.graph.get_operations()):
        return attempt(tf.compat.v1.get_seed(None)[1])
    return function


def _create_outside(next_creator: Any, **options: Any) -> Any:
    """A variable made in a trace that then fails, such as Keras's global seed, would never get its value."""
    with tf.init_scope():
        return next_creator(**options)


@contextmanager
def inlining() -> Iterator[None]:
    """Marks the graph being traced as unigrad's own, so that `vectorise` builds in it directly."""
    before, _thread.graph = getattr(_thread, "graph", None), tf.compat.v1.get_default_graph()
    _thread.graph.unigrad_spoilt = False
    try:
        yield
        if _thread.graph.unigrad_spoilt:
            raise Defeated("the model changes a variable while it runs on one sample")
    finally:
        _thread.graph = before


def is_foreign() -> bool:
    """Whether the graph being traced is the user's own."""
    return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not getattr(_thread, "graph", None)


def unfused(product: Any) -> Any:
    """XLA on a CPU computes garbage where it fuses a broadcast, a matrix product and a sum. This ends the fusion."""
    if tf.executing_eagerly() or not product.dtype.is_floating:
        return product
    return tf.where(tf.math.is_nan(product), tf.constant(math.nan, product.dtype), product)


def vectorise(fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
    """`fn` on each row. It is built in a graph of our own, so that a failure leaves nothing in the user's."""
    if not tf.executing_eagerly() and not is_foreign():
        return _map(fn, batch)
    function = trace(lambda: _map(fn, batch))
    if tf.executing_eagerly() and any(_has_fixed_seed(node) for node in private.inner_nodes(function.graph)):
        raise Defeated("a random operation in an inner graph would repeat its draws on every call")
    return function()


def _has_fixed_seed(node: Any) -> bool:
    return bool(RANDOM.fullmatch(node.op)) and "seed" in node.attr and node.attr["seed"].i != 0


def _map(fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
    graph = tf.compat.v1.get_default_graph()

    @tf.autograph.experimental.do_not_convert
    def body(rows: Arrays) -> Arrays:
        start = len(graph.get_operations())
        try:
            outputs = [tf.convert_to_tensor(output) for output in fn(list(rows))]
        finally:
            added = graph.get_operations()[start:]
            kinds = {op.type for op in added} | {node.op for node in private.inner_nodes(graph)}
            # The vectoriser would write for the first row alone, and mix up the tapes of Python operations.
            effects = sorted(kind for kind in kinds if WRITES.fullmatch(kind) or PYTHON.fullmatch(kind))
            if effects:
                graph.unigrad_spoilt = True
        if effects:
            raise Defeated(f"the model has an effect that cannot be vectorised: {effects[0]}")
        return outputs

    with _quiet(), _keras_in_the_open():
        return tf.vectorized_map(body, batch, warn=False)


def _keras_in_the_open() -> Any:
    keras = sys.modules.get("keras")
    if keras is None or keras.backend.backend() != "tensorflow":
        return nullcontext()
    from unigrad_tensorflow.keras_graphs import in_the_open

    return in_the_open()


@contextmanager
def _quiet() -> Iterator[None]:
    """The vectoriser logs pages about failures and slow conversions that the user can do nothing about."""
    thread = threading.get_ident()

    def keep(entry: logging.LogRecord) -> bool:
        return entry.thread != thread or "parallel_for" not in entry.pathname

    logger = tf.get_logger()
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
