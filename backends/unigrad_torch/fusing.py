"""A traced graph, which is handed to `torch.compile` once it has run for as long as that takes, and if that wins."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from unigrad.contract.backend import Arrays
from unigrad.errors import log
from unigrad.prepared import contest
from unigrad_torch import indices, private
from unigrad_torch.namespace import to_numpy

SECONDS_BEFORE_COMPILING = 30.0


class Fusing:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.run: Callable[[Arrays], Arrays] = self._plain if any(map(_draws, graph.graph.nodes)) else self._timed
        self._spent = 0.0

    def _plain(self, tensors: Arrays) -> Arrays:
        with torch.enable_grad(), private.below_autograd():
            return list(self._graph.forward(*tensors))

    def _timed(self, tensors: Arrays) -> Arrays:
        start = time.perf_counter()
        results = self._plain(tensors)
        self._spent += time.perf_counter() - start
        if self._spent >= SECONDS_BEFORE_COMPILING:
            self.run = self._plain
            try:
                self._compile_if_faster(tensors)
            except Exception as error:  # Such as a missing C++ compiler.
                log.debug("staying off torch.compile: %r", error)
        return results

    def _compile_if_faster(self, tensors: Arrays) -> None:
        function = torch.compile(indices.guarded(self._graph).forward, dynamic=False, fullgraph=True)

        def compiled(tensors: Arrays) -> Arrays:
            with torch.no_grad():
                in_range, *results = function(*tensors)
            return results if in_range else self._plain(tensors)  # That raises torch's own error.

        rival, incumbent = (functools.partial(_finished, run, tensors) for run in (compiled, self._plain))
        if contest.wins(rival, incumbent, lambda: self._plain(list(map(_nudged, tensors))), to_numpy):
            self.run = compiled


def _nudged(tensor: Any) -> Any:
    return tensor.detach() * (1 + torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else tensor


def _draws(node: Any) -> bool:
    """Trial runs must draw no random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _finished(run: Callable[[Arrays], Arrays], tensors: Arrays) -> Arrays:
    results = run(tensors)
    if not all(tensor.is_cpu for tensor in tensors):
        torch.accelerator.synchronize()
    return results
