"""A forward pass on TensorFlow, seen from inside. Its layers are Keras's: see `keras/describe.py`."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from unigrad import cleanup
from unigrad.contract.backend import Arrays
from unigrad.contract.inspector import Inspector
from unigrad.diagnosis.flow import TO_INTEGER, Flow
from unigrad.diagnosis.patching import all_patched
from unigrad_tensorflow import private


class TensorFlowInspector(Inspector):
    libraries = ("tensorflow", "keras", "tf_keras")

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        with cleanup.Block():
            cleanup.later(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield

    def level(self) -> Hashable:
        return tf.executing_eagerly()

    def stop_gradient(self, array: Any) -> Any:
        return tf.stop_gradient(array)

    def aliases(self, array: Any) -> list[Any]:
        return [array, array.handle] if isinstance(array, tf.Variable) else [array]

    @contextmanager
    def following(self, flow: Flow) -> Iterator[None]:
        tensor = type(tf.constant(0))
        # NumPy reads a tensor's buffer without calling any of its methods, so its own functions are watched too.
        exits = [(tensor, "numpy"), (tensor, "__array__"), (np, "asarray"), (np, "array")]
        patches = [(owner, name, flow.leaving("NumPy", getattr(owner, name))) for owner, name in exits]
        patches.append((tensor, "__float__", flow.leaving("float()", tensor.__float__)))
        patches.append((tensor, private.EAGER_COPY, _copying(flow, getattr(tensor, private.EAGER_COPY))))
        with all_patched(patches):
            private.on_each_operation(functools.partial(_note, flow))
            yield

    @contextmanager
    def substituting(self, variables: Arrays, values: Arrays) -> Iterator[Arrays]:
        """A variable has no stand-in that a closure would find, so it holds the value for a while."""
        with cleanup.Block():
            for variable, value in zip(variables, values, strict=True):
                if isinstance(variable, tf.Variable):
                    cleanup.later(variable.assign, tf.identity(variable))
                    variable.assign(value)
            yield [old if isinstance(old, tf.Variable) else new for old, new in zip(variables, values, strict=True)]


def _note(flow: Flow, kind: Any, inputs: Any, attrs: Any, outputs: Any, *name_and_graph: Any, **names: Any) -> None:
    name = tf.compat.as_str(kind).lower()
    if name == "cast" and outputs[0].dtype.is_integer:
        name = TO_INTEGER
    elif name == "stopgradient" or (name == "identity" and not private.recording()):
        name = "stop_gradient"
    if not name.endswith("like"):
        floating = [y for y in outputs if y.dtype.is_floating or y.dtype.is_complex or y.dtype == tf.variant]
        flow.operation(name, inputs, outputs, floating)


def _copying(flow: Flow, native: Any) -> Any:
    """Eagerly, `identity` is a copy and no operation, and `stop_gradient` is that copy off the tape."""

    def copy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        result = native(tensor, *args, **kwargs)
        _note(flow, "identity", [tensor], (), [result])
        return result

    return copy
