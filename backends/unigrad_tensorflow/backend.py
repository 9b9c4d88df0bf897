"""TensorFlow's side of the contract."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays, Backend, Differentiable, OneSample, Pullback, Stage
from unigrad.contract.module import Module
from unigrad.contract.taps import Tap
from unigrad.errors import UnigradError, UnsupportedError
from unigrad.grads import Grads
from unigrad_tensorflow import graphs, kernels, missing, namespace, private
from unigrad_tensorflow.autograd import TapePullback
from unigrad_tensorflow.compiling import Compiled
from unigrad_tensorflow.grads import NestableGrads
from unigrad_tensorflow.modules import TensorFlowModule
from unigrad_tensorflow.saved_models import LoadedModule
from unigrad_tensorflow.tap import tap

private.spare_from_autograph("unigrad", "unigrad_tensorflow", "optree")
private.keep_type_through_autograph(UnigradError)

_NO_GRADIENT = ("gradient registry", "No gradient defined", "Gradient explicitly disabled")


class _Scope(cleanup.Block):
    def __init__(self, device: str | None = None) -> None:
        self._device = device

    def __enter__(self) -> None:
        super().__enter__()
        private.keep_thread_state()
        if self._device:  # Its `__exit__` would raise if an interrupt had left an inner scope open.
            tf.device(self._device).__enter__()


class TensorFlowBackend(Backend):
    name = "tensorflow"
    framework = tf
    xp = namespace

    def is_array(self, value: object) -> bool:
        return isinstance(value, tf.Tensor | tf.Variable)

    def dtype(self, array: Array) -> str:
        return array.dtype.name

    def shape(self, array: Array) -> tuple[int, ...]:
        return tuple(array.shape.as_list())

    def device(self, array: Array) -> Hashable:
        return array.device

    def cast(self, array: Array, dtype: str) -> Array:
        return array if array.dtype.name == dtype else tf.cast(array, dtype)

    def from_numpy(self, array: np.ndarray, dtype: str, like: Array | None) -> Array:
        values = np.asarray(array, tf.as_dtype(dtype).as_numpy_dtype)
        return namespace.asarray(values, device=None if like is None else like.device)

    def to_numpy(self, array: Array) -> np.ndarray:
        return namespace.to_numpy(array)

    def is_concrete(self, array: Array) -> bool:
        return tf.executing_eagerly() and not tf.is_symbolic_tensor(array)

    def protect(self, array: Array, graph: bool) -> Array:
        return tf.convert_to_tensor(array) if isinstance(array, tf.Variable) else array

    def release(self, arrays: Arrays, graph: bool) -> Arrays:
        return [self.protect(array, graph) for array in arrays]

    def adapt(self, value: object, like: Array | None) -> Module | None:
        if private.is_loaded(value):
            return LoadedModule(value)
        return TensorFlowModule(value) if isinstance(value, tf.Module) else None

    def is_frozen(self, array: Array, name: str) -> bool:
        return isinstance(array, tf.Variable) and not array.trainable

    def is_argument(self, parameter: Any) -> bool:
        return isinstance(parameter, tf.Variable) and tf.inside_function() and private.is_argument(parameter)

    def write(self, array: Array, value: Array) -> Array:
        if not isinstance(array, tf.Variable):
            return value
        array.assign(value)
        return array

    def wrap_grads(self, grads: Grads) -> Grads:
        return NestableGrads.of(grads) if grads else grads

    def scope(self, double: bool) -> AbstractContextManager[Any]:
        return _Scope()

    def beside(self, like: Array) -> AbstractContextManager[Any]:
        return _Scope(like.device if tf.executing_eagerly() else None)

    def traceable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return private.with_autograph(function)

    def transforming(self) -> bool:
        return private.recording()

    def translate(self, error: Exception) -> UnigradError | None:
        text = str(error)
        if isinstance(error, LookupError) and any(words in text for words in _NO_GRADIENT):
            return missing.lacking(text)
        if isinstance(error, ValueError) and "DistributedVariable.handle is not available" in text:
            return UnsupportedError(
                "TensorFlow differentiates a strategy's variables one replica at a time, but this call is directly "
                "inside strategy.scope(). Make it in strategy.run, or outside the scope."
            )
        return None

    def vjp(
        self, fn: Differentiable, primals: Arrays, variables: Arrays, *, graph: bool, watching: bool = False
    ) -> Pullback:
        return TapePullback(fn, primals, variables)

    def prefers_loop(self, samples: int) -> bool:
        return tf.executing_eagerly() and samples < graphs.SAMPLES_WORTH_A_TRACE

    def vmap(self, fn: Callable[[Arrays], Arrays], batch: Arrays) -> Arrays:
        return graphs.vectorise(fn, batch, differentiated=True)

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
        return tap(fn, batch, variables, rules, afford)

    def compile(self, fn: Stage, arrays: Arrays, variables: Arrays) -> Stage:
        return Compiled(fn, arrays, variables)

    def repeat_where(self, mask: Array, body: Callable[[Array, Arrays], Arrays], carry: Arrays) -> Arrays:
        return (super().repeat_where if self.is_concrete(mask) else kernels.repeat_where)(mask, body, carry)

    def log_softmax(self, array: Array) -> Array:
        return tf.nn.log_softmax(array)

    cross_entropies: Any = staticmethod(kernels.cross_entropies)
    outer_product: Any = staticmethod(kernels.outer_product)
    scatter_rows: Any = staticmethod(kernels.scatter_rows)
    patches: Any = staticmethod(kernels.patches)
