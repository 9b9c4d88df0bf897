"""The contract, on PyTorch."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from unigrad import errors
from unigrad.contract.backend import Arrays, Backend, Differentiable, OneSample, Preserved, Pullback
from unigrad.contract.module import Module
from unigrad.contract.taps import Tap
from unigrad_torch import compiling, kernels, private, settings
from unigrad_torch.autograd import FuncPullback, GraphPullback
from unigrad_torch.modules import TorchModule
from unigrad_torch.namespace import DTYPE_NAMES, DTYPES, to_numpy, xp
from unigrad_torch.tap import tap
from unigrad_torch.vectorise import Vectorised
from unigrad_torch.weights import PreservedWeights


class TorchBackend(Backend):
    name = "torch"
    framework = torch
    xp = xp
    fills_host_buffers = True

    to_numpy = staticmethod(to_numpy)
    is_concrete = staticmethod(compiling.is_concrete)
    compile = staticmethod(compiling.Compiled)
    full_precision = staticmethod(settings.FullPrecision)
    outer_product = staticmethod(kernels.outer_product)
    scatter_rows = staticmethod(kernels.scatter_rows)
    patches = staticmethod(kernels.patches)
    kernel_gradients = staticmethod(kernels.kernel_gradients)
    squared_norms = staticmethod(kernels.squared_norms)

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def dtype(self, array: Any) -> str:
        return DTYPE_NAMES[array.dtype]

    def device(self, array: Any) -> Hashable:
        return array.device

    def cast(self, array: Any, dtype: str) -> Any:
        return array if array.dtype is DTYPES[dtype] else array.to(DTYPES[dtype])

    def from_numpy(self, array: np.ndarray, dtype: str, like: Any) -> Any:
        if not array.flags.writeable or not array.flags.aligned or any(stride < 0 for stride in array.strides):
            array = array.copy()
        return torch.from_numpy(array).to(torch.get_default_device() if like is None else like.device, DTYPES[dtype])

    def detach(self, array: Any) -> Any:
        return array.clone() if array.is_inference() else array.detach() if array.requires_grad else array

    def protect(self, array: Any, graph: bool) -> Any:
        return (array if graph else array.detach()).clone()

    def release(self, arrays: Arrays, graph: bool) -> Arrays:
        if private.transforms_active():
            return arrays
        released, storages = [], set()
        tracing = compiling.is_tracing()  # A trace does not show what shares memory.
        for array in arrays:
            if array.requires_grad and not graph:
                array = array.detach()
            if tracing or not array.is_contiguous() or array.is_conj() or private.storage_id(array) in storages:
                array = array.clone(memory_format=torch.contiguous_format)
            storages.add(private.storage_id(array))
            released.append(array)
        return released

    def capacity(self, like: Any) -> int:
        return torch.cuda.get_device_properties(like.device).total_memory if like.is_cuda else super().capacity(like)

    def adapt(self, value: object, like: Any) -> Module | None:
        return TorchModule(value) if isinstance(value, torch.nn.Module) else None

    def is_frozen(self, array: Any, name: str) -> bool:
        return isinstance(array, torch.nn.Parameter) and not array.requires_grad

    def write(self, array: Any, value: Any) -> Any:
        with torch.no_grad():
            return array.copy_(value)

    def store(self, parameter: Any, gradient: Any) -> None:
        tensor = parameter if self.is_array(parameter) else parameter.value  # A Keras variable holds its tensor.
        tensor.grad = torch.empty_like(tensor).copy_(gradient.detach())

    def preserve(self, weights: Arrays, graph: bool) -> Preserved:
        return PreservedWeights([] if compiling.is_tracing() else weights, graph)  # A trace refuses writes.

    def scope(self, double: bool) -> Any:
        return settings.Scope()

    def transforming(self) -> bool:
        return private.transforms_active()

    def translate(self, error: Exception) -> errors.UnigradError | None:
        text = str(error) if isinstance(error, RuntimeError) else ""
        if "Can't call numpy() on Tensor that requires grad" in text:
            return errors.disconnected("what was asked for", "the model sends a tensor through NumPy")
        if "to be on the same device" in text or ("and weight type (torch." in text and text.count(".cuda.") == 1):
            return errors.ArgumentError(
                f"The model and its data must lie on one device, but torch says: {text} Move one with .to(device)."
            )
        if "derivative for" in text and "is not implemented" in text:
            return errors.UnsupportedError(f"torch lacks a rule: {text} Use another operator there.")
        return None

    def vjp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool, watching: bool = False
    ) -> Pullback:
        if private.transforms_active():
            return FuncPullback(fn, primals, variables)
        return GraphPullback(fn, primals, variables, graph)

    def vmap(self, fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
        return Vectorised().run(fn, batch)

    def tap(
        self,
        fn: OneSample,
        batch: Arrays,
        variables: Arrays,
        *,
        rules: bool,
        graph: bool,
        afford: Callable[[int], None],
    ) -> tuple[list[list[Tap]], Any, Arrays]:
        return tap(fn, batch, variables, rules, graph, afford)

    def log_softmax(self, array: Any) -> Any:
        return torch.log_softmax(array, -1)
