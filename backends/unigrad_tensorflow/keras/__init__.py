"""Keras 3 on whichever backend it runs: the guest of `unigrad.registry`. It imports no TensorFlow."""

from collections.abc import Callable
from typing import Any

import keras

from unigrad.contract.backend import Backend
from unigrad.contract.module import Module
from unigrad_tensorflow.keras import private
from unigrad_tensorflow.keras.module import KerasModule
from unigrad_tensorflow.keras.pickling import reduce as reduce

get_mask, set_mask = private.get_keras_mask, private.set_keras_mask


def active_backend() -> str:
    return keras.backend.backend()


def adapt(value: object, backend: Backend) -> Module | None:
    return KerasModule(value) if isinstance(value, keras.Layer | keras.Variable) else None


def adapt_loss(loss: Any) -> Callable[[Any, Any], Any] | None:
    """Keras's losses take the targets first."""
    library = (getattr(loss, "__module__", None) or "").startswith(("keras.src.losses", "keras.src.metrics"))
    if isinstance(loss, type) or not (library or isinstance(loss, keras.Loss)):
        return None

    def in_keras_order(output: Any, targets: Any) -> Any:
        # A `Loss` would round both to Keras's default dtype.
        double = isinstance(loss, keras.Loss) and any(map(_is_double, keras.tree.flatten(output)))
        return (private.in_double(loss) if double else loss)(targets, output)

    return in_keras_order


def _is_double(value: Any) -> bool:
    return "float64" in str(getattr(value, "dtype", ""))


def unwrap(value: object) -> Any:
    """The array behind a variable among the data."""
    return value.value if isinstance(value, keras.Variable) else value
