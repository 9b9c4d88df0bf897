"""Sends a Keras model to a worker attribute by attribute.

Keras's own pickling rebuilds it from its config, which a subclass may lack, or have with its defaults in place of
the arguments that it was given.
"""

import sys
from typing import Any

import keras

from unigrad_tensorflow.keras import private

# What `fit` leaves behind cannot be pickled, and no forward pass reads it.
_OF_FIT = ("train_function", "test_function", "predict_function", "history")


def reduce(value: Any) -> Any:
    if isinstance(value, keras.Optimizer):  # Also of `fit`, but reached through TensorFlow's checkpoints too.
        return type(None), ()
    if isinstance(value, private.KerasSaveable):
        state = vars(value) | (dict.fromkeys(vars(value).keys() & _OF_FIT) if isinstance(value, keras.Model) else {})
        name = state.get("name")
        is_literal = isinstance(name, str) and sys.intern("".join(name)) is name  # See `layers.given_name`.
        return object.__new__, (type(value),), (state, is_literal), None, None, _restore
    # These track each item that they are given, so they need their `__init__` first.
    if isinstance(value, private.TrackedList):
        return type(value), (), vars(value), iter(value)
    if isinstance(value, private.TrackedDict):
        return type(value), (), vars(value), None, iter(value.items())
    return NotImplemented


def _restore(value: Any, saved: tuple[dict[str, Any], bool]) -> None:
    state, is_literal = saved
    vars(value).update(state, **({"name": sys.intern(state["name"])} if is_literal else {}))
