"""Pullbacks that can be differentiated again, and vectorised."""

from unigrad.contract.backend import Arrays, Differentiable, Gradients, Pullback
from unigrad.errors import UnsupportedError
from unigrad_mxnet.intercept import scope, tracing
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules.derivatives import pull_back
from unigrad_mxnet.rules.lowering import LOWERINGS
from unigrad_mxnet.runtime.operators import op
from unigrad_mxnet.runtime.session import change, current, recording
from unigrad_mxnet.runtime.tape import Node
from unigrad_mxnet.transforms.vectorise import vmap


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"A gradient that stays differentiable needs second derivatives, but MXNet has none for {what}. "
        "Write that step with other operators, or ask for a first-order gradient only."
    )


class TapedPullback(Pullback):
    """Walks the tape backwards with forward operators, which MXNet records like any others.

    Nothing is marked or detached, so the gradients have the history of everything that they depend on.
    """

    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool) -> None:
        self._graph, self._wanted = graph, list[Array]()
        with recording(True), tracing(lowering=LOWERINGS) as trace:
            change(keeps_history=True)
            primals = [self._watch(primal) for primal in primals]
            self._wanted += current(variables)
            outputs, aux = fn(primals, variables, self._watch)
        self.outputs, self.aux, self._opaque = current(outputs), current(aux), trace.opaque
        self._live = set(map(id, self._wanted))
        self._nodes: list[Node] = []
        for node in trace.nodes:
            if node.recorded and not self._live.isdisjoint(map(id, node.inputs)):
                self._live.update(map(id, node.outputs))
                self._nodes.append(node)

    def _watch(self, array: Array) -> Array:
        with recording(True):
            self._wanted.append(op("_copy", array))
        return self._wanted[-1]

    def pull(self, cotangents: Gradients) -> Gradients:
        if self._opaque:
            raise _unsupported(self._opaque[0])
        sums: dict[int, Array] = {}

        def add(array: Array, gradient: Array) -> None:
            sums[id(array)] = op("elemwise_add", sums[id(array)], gradient) if id(array) in sums else gradient

        wanted = set(map(id, self._wanted))
        with scope(), recording(self._graph):
            for output, cotangent in zip(self.outputs, cotangents, strict=True):
                if cotangent is not None:
                    add(output, *current([cotangent]))
            for node in reversed(self._nodes):
                gs = [sums.get(id(y)) if id(y) in wanted else sums.pop(id(y), None) for y in node.outputs]
                if any(g is not None for g in gs):
                    for position, x in enumerate(node.inputs):
                        if id(x) in self._live:
                            add(x, _pull_one(node, position, gs))
        return [sums.get(id(array)) for array in self._wanted]

    def pull_many(self, cotangents: Gradients) -> Gradients:
        reached: list[bool] = []

        def pull_row(row: Arrays) -> Arrays:
            given = iter(row)
            gradients = self.pull([None if c is None else next(given) for c in cotangents])
            reached.extend(g is not None for g in gradients)
            return [g for g in gradients if g is not None]

        with scope():
            stacked = iter(vmap(pull_row, [c for c in cotangents if c is not None]))
        return [next(stacked) if found else None for found in reached]


def _pull_one(node: Node, position: int, gs: Gradients) -> Array:
    gradient = pull_back(node, position, gs)
    if gradient is None:
        raise _unsupported(f"the operator {node.op}")
    return gradient
