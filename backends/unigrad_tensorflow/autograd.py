"""A forward pass on a tape."""

from typing import Any

import tensorflow as tf

from unigrad import cleanup
from unigrad.contract.backend import Arrays, Differentiable, Gradients, Pullback, pull_mapped
from unigrad.errors import Defeated
from unigrad_tensorflow import backward, graphs, private

_POOLS, _FEW_ROWS = ("MaxPool", "MaxPool3D"), 32


class TapePullback(Pullback):
    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays) -> None:
        watched = []

        def watch(array: Any) -> Any:
            watched.append(_stand_in(tape, array))
            return watched[-1]

        with cleanup.Block():
            private.keep_thread_state()
            backward.expect()
            self._tape = tape = private.start_tape()
            stand_ins = [_stand_in(tape, primal) for primal in primals]
            tape.watch(variables)
            outputs, self.aux = fn(stand_ins, variables, watch)
            self.outputs = [tf.convert_to_tensor(output) for output in outputs]
        self._sources = [*stand_ins, *variables, *watched]

    def pull(self, cotangents: Gradients) -> Gradients:
        pairs = [(y, g) for y, g in zip(self.outputs, cotangents, strict=True) if g is not None]
        if not pairs or not self._sources:
            return [None] * len(self._sources)
        return backward.gradient(self._tape.gradient, [y for y, _ in pairs], self._sources, [g for _, g in pairs])

    def pull_many(self, cotangents: Gradients) -> Gradients:
        rows = next(g for g in cotangents if g is not None).shape[0]
        if tf.executing_eagerly():
            if rows < graphs.ROWS_WORTH_A_TRACE:
                raise Defeated("so few rows take less time than tracing")
        elif rows <= _FEW_ROWS and any(op.type in _POOLS for op in tf.compat.v1.get_default_graph().get_operations()):
            raise Defeated("the vectoriser would copy each pooled image for each row")
        return pull_mapped(graphs.vectorise, self.pull, cotangents)


def _stand_in(tape: Any, array: Any) -> Any:
    stand_in = tf.identity(array)
    tape.watch(stand_in)
    return stand_in
