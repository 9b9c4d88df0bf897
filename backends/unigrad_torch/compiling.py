"""Prepared calls: the forward and backward passes, traced into one graph of operators."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigrad import cleanup
from unigrad.contract.backend import Arrays, Stage
from unigrad.errors import Defeated
from unigrad_torch import private, repairs, settings, tracing
from unigrad_torch.autograd import substituted
from unigrad_torch.fusing import Fusing
from unigrad_torch.layout import ChannelsLast

_Tensor = torch.Tensor
# Variables keep their memory in a trace, so these would read or replace it past the tracer.
_EXPORTS = {_Tensor.numpy, _Tensor.__array__, _Tensor.__dlpack__, _Tensor.data_ptr, _Tensor.data.__set__}
_READS = {_Tensor.tolist, _Tensor.__float__, _Tensor.__int__, _Tensor.__index__, _Tensor.__complex__}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, _Tensor.new_tensor}


def is_tracing() -> bool:
    return tracing.current.get() is not None


def is_concrete(array: Any) -> bool:
    return not (is_tracing() or private.transforms_active() or array.is_meta)


class _Watching(TorchFunctionMode):
    def __init__(self, tracer: tracing.Tracer) -> None:
        super().__init__()
        self._tracer, self.layout = tracer, ChannelsLast()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EXPORTS:
            self._tracer.refuse("the model reaches a tensor's memory")
        if func in _READS:
            args = (self._tracer.read(args[0]),)
        elif func in _CONSTRUCTORS:
            args, kwargs = list(map(self._read_within, args)), {k: self._read_within(v) for k, v in kwargs.items()}
        elif args and not private.transforms_active():  # Under `vmap`, the vectoriser does this.
            if func is torch.conv2d:
                args = (self.layout.images(args[0]), *args[1:])
            if self.layout.handles(func):
                return self.layout.view(func, *args, **kwargs)
        return func(*args, **kwargs)

    def _read_within(self, data: Any) -> Any:
        if torch.is_tensor(data):
            return data
        return substituted(data, lambda item: self._tracer.read(item) if torch.is_tensor(item) else item)


class Compiled:
    """The first call is the trace itself, so that it draws no random numbers beyond its own."""

    def __init__(self, fn: Stage, arrays: Arrays, variables: Arrays) -> None:
        self._fn: Stage | None = fn
        self._device = next((x.device.type for x in (*arrays, *variables)), "cpu")
        self._reduced = settings.reduced_matmuls()

    def __call__(self, arrays: Arrays, variables: Arrays) -> Arrays:
        if torch.is_autocast_enabled(self._device):
            raise Defeated("autocast is on")
        if not self._reduced and settings.reduced_matmuls():
            raise Defeated("TF32 has been switched on since the trace")
        if self._fn:
            (graph, results), self._fn = _trace(self._fn, arrays, variables), None
            self._graph = Fusing(graph)
            return results
        try:
            return self._graph.run([*(x.contiguous() for x in arrays), *variables])
        except RuntimeError as error:  # The trace's views rest on its strides. Any other error comes again.
            raise Defeated(f"the trace failed: {error!r}") from error


def _trace(fn: Stage, arrays: Arrays, variables: Arrays) -> tuple[Any, Arrays]:
    tracer = tracing.Tracer([x.detach().contiguous() for x in arrays], variables)
    with cleanup.Block():
        cleanup.later(tracer.release)
        cleanup.later(tracing.current.set, None)
        tracing.current.set(tracer)
        # A stream that is seeded with the state that it already has would pass for one that was left alone.
        repairs.replace(torch, "manual_seed", lambda *_, **__: tracer.refuse("the model seeds the random stream"))
        with tracer, _Watching(tracer) as mode:
            results = fn(tracer.arrays, variables)
        mode.layout.check()
        return tracer.finish(results)
