"""Every private TensorFlow API that unigrad uses, and why."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.eager import backprop, context, core, execute, record
from tensorflow.python.eager import tape as tapes
from tensorflow.python.eager.polymorphic_function import concrete_function
from tensorflow.python.framework import op_callbacks, op_def_registry, ops
from tensorflow.python.ops import custom_gradient
from tensorflow.python.ops.parallel_for import pfor

from unigrad import cleanup
from unigrad_tensorflow.patches import Wrap

# Tapes


def recording() -> bool:
    """Whether a tape or a forward accumulator is active, which no public function tells."""
    return record.could_possibly_record()


def start_tape() -> Any:
    """A persistent tape that records until the block ends. An interrupt can leave `with tape` recording for good."""
    tape = tf.GradientTape(persistent=True)
    started: list[Any] = []
    cleanup.later(lambda: started and pywrap_tfe.TFE_Py_TapeSetRemove(started.pop()))
    started.append(pywrap_tfe.TFE_Py_TapeSetNew(True, False))
    tape._tape = tapes.Tape(started[0])
    return tape


def skipped_inputs(op: Any) -> Any:
    """The positions of the inputs whose gradients the tape will throw away."""
    return getattr(op, "skip_input_indices", None) or ()


def is_filler(cotangent: Any) -> bool:
    """Whether the tape made these zeros for an output that nothing reads."""
    return getattr(cotangent, "_is_zeros_tensor", False)


def input_count(op: Any) -> int:
    return len(op.inputs or op_def_registry.get(op.type).input_arg)


def declared_inputs(op: Any) -> Iterator[tuple[str, Any]]:
    """The name and dtype of each input, which a tape may have dropped. Nothing for calls, loops and branches."""
    arguments = getattr(op_def_registry.get(op.type), "input_arg", ())
    if not any(argument.type_list_attr for argument in arguments):
        for argument in arguments:
            dtype = tf.as_dtype(argument.type or op.get_attr(argument.type_attr))
            yield from [(argument.name, dtype)] * (op.get_attr(argument.number_attr) if argument.number_attr else 1)


def keeping_inputs(applies: Callable[[str], bool], backward_of: Callable[[Any], Any]) -> list[Wrap]:
    """Record some types of operation with all their inputs. The tape's list of those to drop is compiled in."""

    def run(native: Any) -> Any:
        def fast_path(*args: Any) -> Any:
            if applies(args[1]):
                raise core._FallbackException
            return native(*args)

        return fast_path

    def note(native: Any) -> Any:
        def record_gradient(op_type: str, inputs: Any, attrs: Any, outputs: Any) -> None:
            if not applies(op_type):
                return native(op_type, inputs, attrs, outputs)
            op = backprop._MockOp(attrs, list(inputs), list(outputs), op_type, None)
            return record.record_operation(op_type, outputs, op.inputs, backward_of(op))

        return record_gradient

    return [(pywrap_tfe, "TFE_Py_FastPathExecute", run), (execute, "record_gradient", note)]


# Gradient functions. The public override is for graphs only, and for operations that are yet to be made.

GRADIENTS = ops._gradient_registry


def gradient_wraps(lookup: Any, build_backward: Any, custom: Any) -> list[Wrap]:
    """Wrap the search for a gradient function, the making of a function's backward pass, and a custom gradient."""
    return [
        (type(GRADIENTS), "lookup", lookup),
        (concrete_function._TapeGradientFunctions, "forward", build_backward),
        (custom_gradient, "_eager_mode_decorator", custom),
        (custom_gradient, "_graph_mode_decorator", custom),
    ]


def separate_backward_passes(on_tape: Callable[[], bool], in_graph: Callable[[], bool]) -> list[Wrap]:
    """A `tf.function` caches its backward passes. While a condition holds, it uses caches of unigrad's instead."""

    def cache(name: str, is_ours: Callable[[], bool], _: None) -> property:
        return property(
            lambda owner: vars(owner).setdefault(f"_unigrad{name}" if is_ours() else name, {}),
            lambda owner, value: vars(owner).update({name: value}),
        )

    caches = [
        (concrete_function.ConcreteFunction, "_first_order_tape_functions", on_tape),
        (concrete_function.ConcreteFunction, "_higher_order_tape_functions", on_tape),
        (concrete_function._DelayedRewriteGradientFunctions, "_cached_function_pairs", in_graph),
    ]
    return [(kind, name, functools.partial(cache, name, is_ours)) for kind, name, is_ours in caches]


def gradient_of(op: Any, *cotangents: Any) -> Any:
    function = GRADIENTS.lookup(op.type)
    return [None] * len(op.inputs) if function is None else function(op, *cotangents)


def is_tensorflows(function: Any) -> bool:
    """Not by `__module__`, which a user's wrapper may have copied."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("tensorflow.")


def recomputed(function: Any) -> Callable[..., Any] | None:
    """The user's function, if this is what `tf.recompute_grad` hands to `tf.custom_gradient` for it."""
    if getattr(function, "__qualname__", "") != "recompute_grad.<locals>.inner":
        return None
    plain = _closed_over(function, "f")
    return functools.partial(plain, function.__self__) if inspect.ismethod(function) else plain


def recomputes(name: str, gradient_function: Any) -> bool:
    """Whether `tf.recompute_grad` registered this gradient function for a graph."""
    if not name.startswith("CustomGradient"):
        return False
    own = _closed_over(_closed_over(gradient_function, "tape_grad_fn"), "grad_fn")
    return getattr(own, "__qualname__", "").startswith("recompute_grad.<locals>.inner.<locals>.grad_wrapper")


def _closed_over(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


# A thread's scopes


def keep_thread_state() -> None:
    """Until the block ends. TensorFlow's own `with` blocks stay open if an interrupt comes as they begin or end."""
    eager = context.context()
    own = eager._thread_local_data
    stacks = [(stack, stack[:]) for stack in (ops._default_graph_stack.stack, eager.context_switches.stack)]
    values = [(name, getattr(own, name)) for name in ("is_eager", "scope_name", "device_name", "device_spec")]
    stopped = pywrap_tfe.TFE_Py_TapeSetIsStopped()

    def restore() -> None:
        for stack, items in stacks:
            stack[:] = items
        for name, value in values:
            setattr(own, name, value)
        if not stopped:
            pywrap_tfe.TFE_Py_TapeSetRestartOnThread()

    cleanup.later(restore)


def add_variable_creator(graph: Any, creator: Callable[..., Any]) -> None:
    """`tf.variable_creator_scope`, until the block ends. An interrupt can leave that one open."""
    before = graph._variable_creator_stack
    cleanup.later(setattr, graph, "_variable_creator_stack", before)
    graph._variable_creator_stack = [*before, (100, creator)]


# Graphs


def spare_from_autograph(*packages: str) -> None:
    """Inside a user's `tf.function`, AutoGraph would rewrite every function of ours that a call reaches."""
    rules = tuple(autograph_config.DoNotConvert(package) for package in packages)
    autograph_config.CONVERSION_RULES = rules + tuple(autograph_config.CONVERSION_RULES)


class _Converters:
    """The vectoriser's table of rules, as attributes that can be patched."""

    def __init__(self) -> None:
        self.__dict__ = pfor._pfor_converter_registry


def roll_wrap(applies: Callable[[], bool]) -> Wrap:
    """The vectoriser adds one to a negative axis too, and so rolls along another, even across the samples."""

    def make(native: Any) -> Any:
        def convert(given: Any) -> Any:
            if applies():
                axis = given.unstacked_input(2)
                rank = tf.cast(tf.rank(given.stacked_input(0)) - 1, axis.dtype)
                given.inputs[2] = pfor.wrap(axis % rank, False)
            return native(given)

        return convert

    return _Converters(), "Roll", make


def keep_type_through_autograph(error: type[Exception]) -> None:
    """Inside a user's `tf.function`, AutoGraph would raise a `StagingError` in its place."""
    error.ag_pass_through = True  # type: ignore[attr-defined]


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


def has_custom_gradient(operations: list[Any], graph: Any) -> bool:
    """Among these operations, or in the graph's inner functions."""
    nodes = [op.node_def for op in operations if op.type != "Const"]
    return any("_gradient_op_type" in node.attr for node in (*nodes, *inner_nodes(graph)))


def keep_masks(old: Any, new: Any) -> None:
    """A Keras mask travels as a hidden attribute of its tensor, which a replacement lacks."""
    for before, after in zip(tf.nest.flatten(old), tf.nest.flatten(new), strict=False):
        if after is not before and (mask := getattr(before, "_keras_mask", None)) is not None:
            after._keras_mask = mask


def is_loaded(value: Any) -> bool:
    """Whether `tf.saved_model.load` made this object. Each has a class of its own."""
    kind = value.__class__
    return kind.__name__ == "_UserObject" and kind.__module__ == "tensorflow.python.saved_model.load"


def is_bookkeeping(attribute: str) -> bool:
    """Whether a `tf.Module` keeps this attribute for checkpoints, where it lists all the others again."""
    return attribute.startswith("_self_")


def call(function: Any, tensors: list[Any], captures: list[Any] | None = None) -> list[Any]:
    """A concrete function on tensors known to fit. Checking them takes longer than a small step."""
    return function._call_flat(tensors, captures or function.captured_inputs)


def function_call_wrap(make: Callable[[Any], Any]) -> Wrap:
    """Wrap the method that every call of a `tf.function` goes through."""
    return concrete_function.ConcreteFunction, "_call_flat", make


def is_argument(variable: Any) -> bool:
    """Whether a function that is being traced was given this variable, and so takes any other in its place."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        if any(tensor is variable.handle for tensor in graph.inputs):  # A capture stands there as a placeholder.
            return True
        graph = graph.outer_graph
    return False


def on_each_operation(callback: Callable[..., None]) -> None:
    """`callback(type, inputs, attrs, outputs, ...)` after this thread's operations, until the block ends."""

    def remove() -> None:
        if callback in context.context().op_callbacks:
            op_callbacks.remove_op_callback(callback)

    cleanup.later(remove)
    op_callbacks.add_op_callback(callback)


EAGER_COPY = "_copy"  # The method behind an eager `identity` and `stop_gradient`, which no callback sees.
