"""Takes back what a pass writes to variables, where nothing can stand in for them."""

from typing import Any

import tensorflow as tf

from unigrad_tensorflow import graphs, private


class Undo:
    """A context manager that puts the variables back.

    Raw operations are cheap, and keep to this replica's copy where a strategy's `assign` would gather or refuse.
    """

    def __init__(self, variables: dict[int, Any]) -> None:
        self._variables = variables
        self._before = {position: self.read(position) for position in variables}
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._start = 0 if self._graph is None else len(self._graph.get_operations())

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, *_: object) -> None:
        for position in self.written():
            tf.raw_ops.AssignVariableOp(resource=self._variables[position].handle, value=self._before[position])

    def read(self, position: int) -> Any:
        variable = self._variables[position]
        return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype)

    def written(self) -> list[int]:
        """The variables that the pass may have written. Only a graph shows which."""
        graph = self._graph
        if graph is None:
            return list(self._variables)
        inner = any(graphs.WRITES.fullmatch(node.op) for node in private.inner_nodes(graph))
        writers = [
            op
            for op in graph.get_operations()[self._start :]
            if graphs.WRITES.fullmatch(op.type) or (inner and op.type.endswith(("Call", "While", "If", "Case")))
        ]
        handles = {id(tensor) for op in writers for tensor in op.inputs}
        return [position for position, v in self._variables.items() if id(graph.capture(v.handle)) in handles]

    def changed(self, position: int) -> bool:
        if self._graph is not None:
            return position in self.written()
        return self.read(position).numpy().tobytes() != self._before[position].numpy().tobytes()
