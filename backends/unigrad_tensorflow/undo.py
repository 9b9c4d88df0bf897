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
        self._before = {position: _values(variable) for position, variable in variables.items()}
        self._graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        self._start = 0 if self._graph is None else len(self._graph.get_operations())

    def __enter__(self) -> "Undo":
        return self

    def __exit__(self, *_: object) -> None:
        for position in self.written():
            for handle, value in zip(_handles(self._variables[position]), self._before[position], strict=True):
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def read(self, position: int) -> Any:
        return _values(self._variables[position])[0]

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
        return [position for position, v in self._variables.items() if id(graph.capture(_handles(v)[0])) in handles]

    def changed(self, position: int) -> bool:
        if self._graph is not None:
            return position in self.written()
        return self.read(position).numpy().tobytes() != self._before[position][0].numpy().tobytes()


def _handles(variable: Any) -> list[Any]:
    if isinstance(variable, tf.distribute.DistributedValues) and tf.distribute.in_cross_replica_context():
        return [copy.handle for copy in variable.values]
    return [variable.handle]


def _values(variable: Any) -> list[Any]:
    return [tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype) for handle in _handles(variable)]
