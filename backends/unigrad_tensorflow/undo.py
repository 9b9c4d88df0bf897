"""Takes back what a pass writes to variables, where nothing can stand in for them."""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from unigrad import cleanup
from unigrad_tensorflow import graphs, patches, private


class _Thread(threading.local):
    listeners: tuple[Callable[[list[Any], bool], None], ...] = ()


_thread = _Thread()


class Undo:
    """A context manager, inside a `cleanup.Block`, that puts the variables back.

    Raw operations are cheap, and keep to this replica's copy where a strategy's `assign` would gather or refuse.
    """

    def __init__(self, variables: dict[int, Any]) -> None:
        self._variables = variables
        self._before = {position: _values(variable) for position, variable in variables.items()}
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._start = 0 if self._graph is None else len(self._graph.get_operations())

    def __enter__(self) -> "Undo":
        if self._graph is None:  # An interrupted trace never runs.
            cleanup.later(self._restore)
            private.keep_thread_state()
        return self

    def __exit__(self, *_: object) -> None:
        if self._graph is not None:
            self._restore()

    def _restore(self) -> None:
        for position in self.written():
            for handle, value in zip(_handles(self._variables[position]), self._before[position], strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def add(self, variables: dict[int, Any]) -> None:
        """In mid-pass, perhaps from an inner graph."""
        new = {position: variable for position, variable in variables.items() if position not in self._variables}
        if new:
            with tf.init_scope() if self._graph is None else self._graph.as_default():
                self._before |= {position: _values(variable) for position, variable in new.items()}
            self._variables = self._variables | new

    def read(self, position: int) -> Any:
        return _values(self._variables[position])[0]

    def written(self) -> list[int]:
        """The variables that the pass may have written. Only a graph shows which."""
        graph = self._graph
        if graph is None or not self._variables:
            return list(self._variables)
        inner = any(graphs.WRITES.fullmatch(node.op) for node in private.inner_nodes(graph))
        writers = [
            op
            for op in graph.get_operations()[self._start :]
            if graphs.WRITES.fullmatch(op.type) or (inner and op.type.endswith(("Call", "While", "If", "Case")))
        ]
        handles = {id(tensor) for op in writers for tensor in op.inputs}
        return [position for position, v in self._variables.items() if id(graph.capture(_handles(v)[0])) in handles]

    def changed(self, position: int) -> bool:
        if self._graph is not None:
            return position in self.written()
        return self.read(position).numpy().tobytes() != self._before[position][0].numpy().tobytes()


def before_functions(listener: Callable[[list[Any], bool], None]) -> None:
    """Until the block ends, `listener(its tensors, whether it writes)` before this thread calls a `tf.function`."""
    patches.hold(_WRAPS)
    patches.assign(_thread, "listeners", (*_thread.listeners, listener))


def _announcing(native: Any) -> Any:
    def call(function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        for listener in _thread.listeners:
            listener([*tensor_inputs, *captured_inputs], _writes(function.graph))
        return native(function, tensor_inputs, captured_inputs)

    return call


def _writes(graph: Any) -> bool:
    if not hasattr(graph, "unigrad_writes"):
        kinds = {op.type for op in graph.get_operations()} | {node.op for node in private.inner_nodes(graph)}
        graph.unigrad_writes = any(map(graphs.WRITES.fullmatch, kinds))
    return graph.unigrad_writes


_WRAPS = [private.function_call_wrap(_announcing)]


def _handles(variable: Any) -> list[Any]:
    if isinstance(variable, tf.distribute.DistributedValues) and tf.distribute.in_cross_replica_context():
        return [copy.handle for copy in variable.values]
    return [variable.handle]


def _values(variable: Any) -> list[Any]:
    return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype) for handle in _handles(variable)]
