"""`ug.prepare`: a graph, and XLA where that proves faster."""

import functools
import re
from typing import Any

import ml_dtypes
import tensorflow as tf

from unigrad.contract.backend import Arrays, Stage
from unigrad.errors import Defeated
from unigrad.prepared import contest
from unigrad_tensorflow import graphs, kernels, namespace, private

_CALLS_BEFORE_XLA = 2  # A step that is called once or twice would never earn back the compilation.
# XLA draws other numbers, drops checks, and a trial run must have no effects.
_NOT_FOR_XLA = re.compile(
    f"{graphs.WRITES.pattern}|{graphs.PYTHON.pattern}|.*(Random|Normal|Multinomial|Rng|Print).*|Assert|CheckNumerics.*"
    "|MaxPool.*GradGrad.*"  # It finds these maxima in 16 bits, which one batch may not show.
)
# An index out of range is an error in these, but XLA clamps it.
_LOOKUPS = ("GatherV2", "ResourceGather", "SparseSoftmaxCrossEntropyWithLogits", "GatherNd", "ResourceGatherNd")


class Compiled:
    def __init__(self, fn: Stage, arrays: Arrays, variables: Arrays) -> None:
        # A variable is captured, and so has its current value. A plain tensor has to be an argument.
        self._passed = [p for p, variable in enumerate(variables) if not isinstance(variable, tf.Variable)]
        self._captured = [(p, variable) for p, variable in enumerate(variables) if p not in self._passed]
        self._specs = [tf.TensorSpec(a.shape, a.dtype) for a in self._arguments(arrays, variables)]

        def body(*arguments: Any) -> Arrays:
            values = list(variables)
            for position, value in zip(self._passed, arguments[len(arrays) :], strict=True):
                values[position] = value
            with graphs.inlining():
                outputs = [tf.convert_to_tensor(y) for y in fn(list(arguments[: len(arrays)]), values)]
            self._count = len(outputs)
            return [*outputs, *_indices_in_range(outputs)]

        self._graph = graphs.trace(body, *self._specs)
        captured = {id(tensor) for tensor, _ in self._graph.graph.captures}
        if any(id(variables[position]) in captured for position in self._passed):
            raise Defeated("the model also reads a parameter through a closure, where a graph would freeze it")
        self._xla: Any = None
        self._calls = 0

    def _arguments(self, arrays: Arrays, variables: Arrays) -> Arrays:
        tensors = (array if isinstance(array, tf.Tensor) else tf.convert_to_tensor(array) for array in arrays)
        return [*tensors, *(variables[position] for position in self._passed)]

    def __call__(self, arrays: Arrays, variables: Arrays) -> Arrays:
        if any(variables[position] is not variable for position, variable in self._captured):
            raise Defeated("the graph holds other variables than these")
        arguments = self._arguments(arrays, variables)
        if tf.executing_eagerly() and not private.recording():
            self._calls += 1
            if self._calls == _CALLS_BEFORE_XLA + 1:
                self._xla = self._xla_if_faster(arguments)
            if self._xla is not None:
                results = private.call(self._xla, arguments)
                if all(results[self._count :]):
                    return results[: self._count]
        return private.call(self._graph, arguments)[: self._count]

    def _xla_if_faster(self, arguments: Arrays) -> Any:
        """On a CPU it makes dense layers faster, and per-sample convolutions many times slower."""
        graph = self._graph.graph
        inner = {node.op for node in private.inner_nodes(graph)}
        kinds = inner | {op.type for op in graph.get_operations()}
        if any(map(_NOT_FOR_XLA.fullmatch, kinds)) or inner.intersection(_LOOKUPS):
            return None
        try:
            xla = graphs.trace(self._graph, *self._specs, jit_compile=True)
            rival, incumbent = (functools.partial(_finished, function, arguments) for function in (xla, self._graph))
            return xla if contest.wins(rival, incumbent, lambda: self._nudged(arguments), namespace.to_numpy) else None
        except (tf.errors.OpError, ValueError):  # XLA lacks an operation, or the variables are on several devices.
            return None

    def _nudged(self, arguments: Arrays) -> Arrays:
        def nudge(x: Any) -> Any:
            return x * (1 + float(ml_dtypes.finfo(x.dtype.as_numpy_dtype).eps)) if x.dtype.is_floating else x

        copies = {id(variable.handle): tf.Variable(nudge(variable)) for _, variable in self._captured}
        captures = [copies[id(x)].handle if id(x) in copies else x for x in self._graph.captured_inputs]
        return private.call(self._graph, list(map(nudge, arguments)), captures)


def _finished(function: Any, arguments: Arrays) -> Arrays:
    results = private.call(function, arguments)
    tf.test.experimental.sync_devices()
    return results


def _indices_in_range(outputs: Arrays) -> Arrays:
    """Nothing, or one flag for all the lookups that the outputs depend on."""
    pending, seen, flags = [output.op for output in outputs], set(), []
    while pending:
        op = pending.pop()
        if op not in seen:
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs]
            if op.type in _LOOKUPS and kernels.IN_RANGE not in op.name:
                indices = op.inputs[1]
                flags.append(tf.reduce_all((indices >= 0) & (indices < tf.cast(_bound(op), indices.dtype))))
    return [tf.reduce_all(flags)] if flags else []


def _bound(op: Any) -> Any:
    table, indices = op.inputs[:2]
    shape = tf.raw_ops.VariableShape(input=table) if table.dtype == tf.resource else tf.shape(table)
    if op.type.endswith("Nd"):
        return shape[: tf.shape(indices)[-1]]
    if op.type == "ResourceGather":
        return shape[op.get_attr("batch_dims")]
    return shape[op.inputs[2] if op.type == "GatherV2" else -1]
