"""Prepared calls: the forward and backward passes, traced into one graph of operators."""

from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigrad.contract.backend import Arrays, Stage
from unigrad.errors import Defeated
from unigrad_torch import private
from unigrad_torch.fusing import Fusing
from unigrad_torch.layout import ChannelsLast
from unigrad_torch.simplify import simplify

_tracing: ContextVar[bool] = ContextVar("tracing", default=False)
_EXPORTS = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__, torch.Tensor.__dlpack__)


is_tracing = _tracing.get


def is_concrete(array: Any) -> bool:
    return not (_tracing.get() or private.transforms_active() or array.is_meta)


class _Traced(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.layout = ChannelsLast()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            raise Defeated("values that leave torch would be fixed at the trace")
        if args and not private.transforms_active():  # Under `vmap`, the vectoriser does this.
            if func is torch.conv2d:
                args = (self.layout.images(args[0]), *args[1:])
            if self.layout.handles(func):
                return self.layout.view(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def compile_stage(fn: Stage, arrays: Arrays, variables: Arrays) -> Stage:
    device = next((x.device.type for x in (*arrays, *variables)), "cpu")
    _refuse_autocast(device)
    graph = Fusing(_trace(fn, arrays, variables))

    def run(arrays: Arrays, variables: Arrays) -> Arrays:
        _refuse_autocast(device)
        try:
            return graph.run([*(x.contiguous() for x in arrays), *variables])
        except RuntimeError as error:  # The trace's views rest on its strides. Any other error comes again.
            raise Defeated(f"the trace failed: {error!r}") from error

    return run


def _refuse_autocast(device: str) -> None:
    if torch.is_autocast_enabled(device):
        raise Defeated("autocast is on")


def _trace(fn: Stage, arrays: Arrays, variables: Arrays) -> Any:
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

    def flat(*tensors: Any) -> Arrays:
        with _Traced() as mode:
            results = fn(list(tensors[: len(arrays)]), list(tensors[len(arrays) :]))
        mode.layout.check()
        return results

    # The tracer follows the very tensors that it is given, so a variable in a closure becomes an argument too.
    token = _tracing.set(True)
    try:
        with torch.random.fork_rng():
            graph = make_fx(flat)(*(x.detach().contiguous() for x in arrays), *variables)
    finally:
        _tracing.reset(token)
    for node in graph.graph.nodes:
        if _shape_depends_on_values(node):
            raise Defeated(f"the shape of {node.target} depends on values")
    simplify(graph.graph)
    graph.recompile()
    return graph


def _shape_depends_on_values(node: Any) -> bool:
    if node.target is torch.ops.aten.index.Tensor:
        return any(index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8) for index in node.args[1])
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
