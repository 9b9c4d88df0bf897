"""`vmap` for MXNet: trace the function on one sample, then replay its operators on all of them."""

from collections.abc import Callable, Mapping
from typing import Any

from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated
from unigrad_mxnet import namespace as xp
from unigrad_mxnet.intercept import tracing
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules.batching import Site, run_batched
from unigrad_mxnet.runtime.operators import op, reshape
from unigrad_mxnet.runtime.session import current, recording
from unigrad_mxnet.runtime.tape import Node

# Operator -> the operand of which it reads only the shape.
_SHAPE_ONLY = {
    **dict.fromkeys(["ones_like", "zeros_like", "shape_array", "size_array"], 0),
    **dict.fromkeys(["_contrib_arange_like", "_contrib_index_array"], 0),
    **dict.fromkeys(["reshape_like", "broadcast_like", "slice_like"], 1),
}


def vmap(fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
    replay = Replay(fn, batch)
    for node in replay.nodes:
        replay.step(node)
    return [replay.stacked(output) for output in replay.outputs]


class Replay:
    """What depends on no sample is not computed again: the traced arrays are its values."""

    def __init__(
        self, fn: Callable[[Arrays], Arrays], batch: Arrays, lowering: Mapping[str, Any] | None = None
    ) -> None:
        if not batch or not all(array.size for array in batch):
            raise Defeated("the batch is empty")
        self.size = batch[0].shape[0]
        with recording(False):
            sample = [reshape(op("slice_axis", x, axis=0, begin=0, end=1), x.shape[1:]) for x in batch]
        with tracing(abstract=True, lowering=lowering) as trace:
            self.outputs = current(fn(list(sample)))
        self.nodes = trace.replayable(self.outputs)
        self.batched = dict(zip(map(id, sample), batch, strict=True))
        self._sample = sample  # Alive, so that no other array takes their ids.
        self._last_use = {id(x): node for node in self.nodes for x in node.inputs}
        for output in self.outputs:
            self._last_use.pop(id(output), None)

    def site(self, node: Node) -> Site:
        batched = [self.batched.get(id(x)) for x in node.inputs]
        if node.op in _SHAPE_ONLY:
            batched[_SHAPE_ONLY[node.op]] = None
        return Site(node, batched, self.size)

    def step(self, node: Node) -> None:
        site = self.site(node)
        if node.random or any(x is not None for x in site.batched):
            self.finish(node, run_batched(site))

    def finish(self, node: Node, outputs: Arrays) -> None:
        self.batched.update(zip(map(id, node.outputs), outputs, strict=True))
        for x in node.inputs:
            if self._last_use.get(id(x)) is node:
                self.batched.pop(id(x), None)

    def stacked(self, array: Array) -> Array:
        shape = (self.size, *array.shape)
        if id(array) in self.batched:
            return reshape(self.batched[id(array)], shape)
        return xp.broadcast_to(array, shape)
