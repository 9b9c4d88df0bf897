"""The MXNet backend."""

import re
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from unigrad import memory
from unigrad.contract.backend import Array, Arrays, Backend, Differentiable, OneSample, Preserved, Pullback, Stage
from unigrad.contract.module import Module
from unigrad.contract.taps import Tap
from unigrad.errors import ArgumentError, UnigradError, UnsupportedError
from unigrad_mxnet import intercept, kernels, namespace, private
from unigrad_mxnet.gluon.modules import GluonModule
from unigrad_mxnet.private import NDArray, mx
from unigrad_mxnet.rules.missing import no_derivative
from unigrad_mxnet.runtime import operators
from unigrad_mxnet.runtime.session import recording, session
from unigrad_mxnet.runtime.writes import Guard, overwrite
from unigrad_mxnet.transforms.autograd import record
from unigrad_mxnet.transforms.compiling import Compiled
from unigrad_mxnet.transforms.tap import tap
from unigrad_mxnet.transforms.vectorise import vmap

# The dtypes that MXNet lacks or has few operators for.
_STORED_AS = {"bool": "uint8", "int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


class MXNetBackend(Backend):
    name = "mxnet"
    framework = mx
    xp = namespace
    fills_host_buffers = True

    # Arrays

    def is_array(self, value: object) -> bool:
        return isinstance(value, NDArray)

    def dtype(self, array: Array) -> str:
        return operators.dtype_of(array)

    def device(self, array: Array) -> Hashable:
        return array.ctx

    def cast(self, array: Array, dtype: str) -> Array:
        return operators.cast(array, dtype)

    def from_numpy(self, array: np.ndarray, dtype: str, like: Array | None) -> Array:
        if "complex" in dtype:
            raise UnsupportedError(f"MXNet has no complex numbers, got {dtype}. Pass the two parts as real arrays.")
        return namespace.asarray(array, dtype=_STORED_AS.get(dtype, dtype), device=None if like is None else like.ctx)

    def to_numpy(self, array: Array) -> np.ndarray:
        if self.dtype(array) == "bfloat16":
            array = operators.constant("amp_cast", array, dtype="float32")
        return array.asnumpy() if array.size else np.empty(array.shape, array.dtype)

    def is_concrete(self, array: Array) -> bool:
        return not (operators.in_call() and session.abstract)

    def detach(self, array: Array) -> Array:
        return operators.cut(array)

    def protect(self, array: Array, graph: bool) -> Array:
        if not array.size:
            return array
        with recording(graph):
            return operators.op("_copy", array)

    def release(self, arrays: Arrays, graph: bool) -> Arrays:
        results = []
        for array in arrays:
            if array.stype != "default":
                array = array.tostype("default")
            elif not private.claim_fresh(array, session.call):
                array = self.protect(array, graph)
            results.append(array if graph else operators.cut(array))
        for array in results:
            array.wait_to_read()  # So that a failing operator raises in this call.
        return results

    def capacity(self, like: Array) -> int:
        ctx = like.ctx
        return mx.context.gpu_memory_info(ctx.device_id)[1] if ctx.device_type == "gpu" else memory.host_capacity()

    # Models

    def adapt(self, value: object, like: Array | None) -> Module | None:
        if isinstance(value, mx.gluon.Block | mx.gluon.Parameter | mx.gluon.ParameterDict):
            return GluonModule(value, like if isinstance(like, NDArray) else None)
        return None

    def write(self, array: Array, value: Array) -> Array:
        overwrite(array, value)
        return array

    def preserve(self, weights: Arrays, graph: bool) -> Preserved:
        return Guard(weights)

    def store(self, parameter: Any, gradient: Array) -> None:
        copies = [parameter] if isinstance(parameter, NDArray) else private.copies(parameter)
        array = next((copy for copy in copies if copy.ctx == gradient.ctx), copies[0])
        if array.grad is None:
            raise ArgumentError(
                f".store() writes gradient buffers, but {getattr(parameter, 'name', 'an array')} has none. "
                "Set its grad_req to 'write' or call attach_grad(), or leave it out with params=."
            )
        with recording(False):
            operators.cast(gradient, array.dtype).copyto(array.grad)
        private.mark_gradient_fresh(array)

    # Autograd

    def reduce(self, value: object) -> Any:
        # A hybridized block's compiled graph cannot be pickled. Without it, the block compiles again.
        return (type(None), ()) if isinstance(value, mx.nd.CachedOp) else NotImplemented

    def scope(self, double: bool) -> AbstractContextManager[Any]:
        return intercept.scope()

    def translate(self, error: Exception) -> UnigradError | None:
        if found := isinstance(error, mx.MXNetError) and re.search(r"Operator (\w+) is non-diff", str(error)):
            name = found[1].removeprefix("_backward_")
            return no_derivative(name, "derivative" if name == found[1] else "second derivative")
        if type(error) is RuntimeError and "was not initialized on context" in str(error):
            return ArgumentError(
                f"The model and its inputs must be on one device. {error} "
                "Move the inputs with .as_in_context(), or the model with .collect_params().reset_ctx()."
            )
        return None

    def vjp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool, watching: bool = False
    ) -> Pullback:
        _keep_history(graph)
        with intercept.scope():
            return record(fn, primals, variables, graph)

    def vmap(self, fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
        with intercept.scope():
            return vmap(fn, batch)

    def tap(
        self,
        fn: OneSample,
        batch: Arrays,
        variables: Arrays,
        *,
        rules: bool,
        graph: bool,
        afford: Callable[[int], None],
    ) -> tuple[list[list[Tap]], Array, Arrays]:
        _keep_history(graph)
        with intercept.scope():
            return tap(fn, batch, variables, rules, graph, afford)

    def prefers_loop(self, samples: int) -> bool:
        return samples < 3  # Vectorising runs the model twice.

    def compile(self, fn: Stage, arrays: Arrays, variables: Arrays) -> Stage:
        with intercept.scope():
            return Compiled(fn, arrays, variables)

    # Kernels

    log_softmax: Any = staticmethod(kernels.log_softmax)
    cross_entropies = staticmethod(kernels.cross_entropies)
    squared_norms = staticmethod(kernels.squared_norms)
    outer_product = staticmethod(kernels.outer_product)
    scatter_rows = staticmethod(kernels.scatter_rows)
    patches = staticmethod(kernels.patches)
    kernel_gradients = staticmethod(kernels.kernel_gradients)


def _keep_history(graph: bool) -> None:
    """Record what the core makes of the gradients too. The end of the call's scope turns it off again."""
    if graph and operators.in_call():
        mx.autograd.set_recording(True)
