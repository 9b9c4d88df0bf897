"""Keras 2, the package `tf_keras`: a guest of `unigrad.registry` that runs on TensorFlow alone."""

from collections.abc import Callable
from typing import Any

import tf_keras

from unigrad.contract.backend import Backend
from unigrad.contract.module import Module
from unigrad_tensorflow.keras2 import private
from unigrad_tensorflow.keras2.module import Keras2Module

get_mask, set_mask = private.get_mask, private.set_mask


def active_backend() -> str:
    return "tensorflow"


def adapt(value: object, backend: Backend) -> Module | None:
    return Keras2Module(value) if isinstance(value, tf_keras.layers.Layer) else None


def adapt_loss(loss: Any) -> Callable[[Any, Any], Any] | None:
    """Keras's losses take the targets first."""
    library = (getattr(loss, "__module__", None) or "").startswith(("tf_keras.src.losses", "tf_keras.src.metrics"))
    if not (library or isinstance(loss, tf_keras.losses.Loss)):
        return None
    return lambda output, targets: loss(targets, output)


def reduce(value: object) -> Any:
    return NotImplemented
