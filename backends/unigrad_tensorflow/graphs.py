"""Tracing and vectorising, kept from the cases in which a graph does not do what the Python did."""

import importlib
import logging
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from unigrad import cleanup
from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated
from unigrad_tensorflow import patches, private

# Tracing and vectorising costs about as much as this many eager gradients, or this many backward passes alone.
SAMPLES_WORTH_A_TRACE, ROWS_WORTH_A_TRACE = 24, 48

WRITES = re.compile(r"Assign.*VariableOp|Resource(Scatter|Apply|SparseApply|StridedSliceAssign).*")
RANDOM = re.compile(r"Random.*|(Parameterized)?TruncatedNormal|Multinomial")
PYTHON = re.compile(r"(Eager)?PyFunc(Stateless)?")


class _Thread(threading.local):
    graph: Any = None  # The one that `inlining` has marked.
    vectorising = False


_thread = _Thread()


def trace(fn: Callable[..., Any], *specs: Any, **options: Any) -> Any:
    """`fn` as a concrete function, outside every cache of TensorFlow's."""
    from_eager = tf.executing_eagerly() or _stands_for_eager()

    def attempt(seed: int | None) -> Any:
        @cleanup.protected  # TensorFlow checks its scopes as the trace ends, and its error would replace Ctrl-C.
        def body(*args: Any) -> Any:
            graph = tf.compat.v1.get_default_graph()
            graph.unigrad_from_eager = from_eager
            if seed is not None:
                graph.seed = seed
            private.add_variable_creator(graph, _create_outside)
            return fn(*args)

        with cleanup.Block():
            private.keep_thread_state()
            for library in _keras_libraries():
                patches.hold(library.TRACING)
            return tf.function(body, autograph=False, **options).get_concrete_function(*specs)

    function = attempt(None)
    if function.graph.seed is None or not tf.executing_eagerly():
        return function
    # After `tf.random.set_seed`, every new graph would start on the same draws.
    if any(RANDOM.fullmatch(op.type) for op in function.graph.get_operations()):
        return attempt(tf.compat.v1.get_seed(None)[1])
    return function


def _stands_for_eager() -> bool:
    return getattr(tf.compat.v1.get_default_graph(), "unigrad_from_eager", False)


def hiding_the_activation(native: Any) -> Any:
    """A Keras cross-entropy clips probabilities. In a graph it would go back to the logits behind them instead."""

    def get_logits(output: Any, *args: Any, **kwargs: Any) -> Any:
        hide = _stands_for_eager() and tf.is_symbolic_tensor(output) and not hasattr(output, "_keras_logits")
        return native(tf.identity(output) if hide else output, *args, **kwargs)

    return get_logits


def _create_outside(next_creator: Any, **options: Any) -> Any:
    """A variable made in a trace that then fails, such as Keras's global seed, would never get its value."""
    with tf.init_scope():
        return next_creator(**options)


@contextmanager
def inlining() -> Iterator[None]:
    """Marks the graph being traced as unigrad's own, so that `vectorise` builds in it directly."""
    graph = tf.compat.v1.get_default_graph()
    graph.unigrad_spoilt = False
    with cleanup.Block():
        patches.assign(_thread, "graph", graph)
        yield
    if graph.unigrad_spoilt:
        raise Defeated("the model changes a variable while it runs on one sample")


def is_foreign() -> bool:
    """Whether the graph being traced is the user's own."""
    return not tf.executing_eagerly() and tf.compat.v1.get_default_graph() is not _thread.graph


def is_vectorising() -> bool:
    return _thread.vectorising


_REPAIRS = [private.roll_wrap(is_vectorising)]


def unfused(product: Any) -> Any:
    """XLA on a CPU computes garbage where it fuses a broadcast, a matrix product and a sum. This ends the fusion."""
    if tf.executing_eagerly() or not product.dtype.is_floating:
        return product
    return tf.where(tf.math.is_nan(product), tf.constant(math.nan, product.dtype), product)


def vectorise(fn: Callable[[Arrays], Arrays], batch: Arrays, differentiated: bool = False) -> Arrays:
    """`fn` on each row. It is built in a graph of our own, so that a failure leaves nothing in the user's."""
    differentiated = differentiated or private.recording()
    if not tf.executing_eagerly() and not is_foreign():
        return _map(fn, batch, differentiated)
    function = trace(lambda: _map(fn, batch, differentiated))
    if tf.executing_eagerly() and any(_has_fixed_seed(node) for node in private.inner_nodes(function.graph)):
        raise Defeated("a random operation in an inner graph would repeat its draws on every call")
    return function()


def _has_fixed_seed(node: Any) -> bool:
    return bool(RANDOM.fullmatch(node.op)) and "seed" in node.attr and node.attr["seed"].i != 0


def _map(fn: Callable[[Arrays], Arrays], batch: Arrays, differentiated: bool) -> Arrays:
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
        if differentiated and private.has_custom_gradient(added, graph):
            raise Defeated("a vectorised operation loses its custom gradient")
        return outputs

    with cleanup.Block():
        _quieten()
        patches.hold(_REPAIRS)
        for library in _keras_libraries():
            patches.hold(library.VECTORISING)
        patches.assign(_thread, "vectorising", True)
        return tf.vectorized_map(body, batch, warn=False)


def _keras_libraries() -> list[Any]:
    """For each Keras in use on TensorFlow, the module that adapts it to graphs."""
    keras = sys.modules.get("keras")
    names = ["keras_graphs"] if keras and keras.backend.backend() == "tensorflow" else []
    names += ["keras2.graphs"] if sys.modules.get("tf_keras") else []
    return [importlib.import_module(f"unigrad_tensorflow.{name}") for name in names]


def _quieten() -> None:
    """Until the block ends. The vectoriser logs pages about failures that the user can do nothing about."""
    thread = threading.get_ident()

    def keep(entry: logging.LogRecord) -> bool:
        return entry.thread != thread or "parallel_for" not in entry.pathname

    cleanup.later(tf.get_logger().removeFilter, keep)
    tf.get_logger().addFilter(keep)
