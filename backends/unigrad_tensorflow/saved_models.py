"""What `tf.saved_model.load` returns: a `tf.Module` in all but its class."""

from typing import Any

import tensorflow as tf

from unigrad_tensorflow import private
from unigrad_tensorflow.modules import TensorFlowModule

_SEEDS = ("StateVar", "seed_generator_state")  # Of `tf.random.Generator` and of Keras. They advance as in a plain call.


class LoadedModule(TensorFlowModule):
    def __init__(self, model: Any, name: str = "") -> None:
        self._seen = {id(model)}
        super().__init__(model, name)

    def _members(self, holder: Any) -> Any:
        """Each once, since a saved Keras model lists its parts again and again."""
        members = sorted(super()._members(holder), key=lambda member: str(member[0]).startswith("_"))
        for key, value in members:
            is_seed = isinstance(value, tf.Variable) and any(name in value.name for name in _SEEDS)
            if id(value) not in self._seen and not is_seed and key != "optimizer":
                self._seen.add(id(value))
                yield key, value

    def _is_layer(self, value: Any) -> bool:
        return private.is_loaded(value) or super()._is_layer(value)

    def _is_lazy(self, name: str, layer: Any) -> bool:
        return False
