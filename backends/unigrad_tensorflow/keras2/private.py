"""Every private API of Keras 2 that unigrad uses, and why."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tf_keras.src import backend
from tf_keras.src.engine import base_layer_utils, functional
from tf_keras.src.mixed_precision import autocast_variable
from tf_keras.src.utils.generic_utils import to_snake_case

from unigrad import cleanup
from unigrad_tensorflow.patches import Wrap

Functional = functional.Functional  # The base of `Sequential` too.

TRACKED = "_self_tracked_trackables"  # All that a layer holds. The public lists mix all depths.


def tracked(holder: Any, containers: list[Any]) -> Iterator[Any]:
    """What a layer holds, directly or in nests. Those are added to `containers`."""
    containers.append(holder)
    for value in holder.values() if isinstance(holder, Mapping) else holder:
        if isinstance(value, list | tuple | Mapping):
            yield from tracked(value, containers)
        else:
            yield value


def own_weights(layer: Any) -> list[Any]:
    """Frozen or not."""
    return layer._trainable_weights


def own_state(layer: Any) -> list[Any]:
    """With a stateful recurrence's variables, which Keras lists nowhere."""
    states = tf.nest.flatten(getattr(layer, "_states", None))
    return [*layer._non_trainable_weights, *(state for state in states if isinstance(state, tf.Variable))]


def own_metrics(layer: Any) -> list[Any]:
    return layer._metrics


def keep_losses(layer: Any) -> None:
    """Until the block ends. A call replaces the list behind `add_loss`."""
    own = vars(layer._thread_local)
    before = list(own.get("_eager_losses", ()))
    cleanup.later(lambda: own.update(_eager_losses=before[:]))


def inherited_training() -> Any:
    """The `training` of the layer that is calling, if any."""
    return base_layer_utils.call_context().training


def keep_thread_state() -> None:
    """Until the block ends. Keras's own scopes stay open if an interrupt comes as they begin or end."""
    context, casting = vars(base_layer_utils.call_context()), vars(autocast_variable._autocast_dtype)
    cleanup.later(context.update, context.copy())
    cleanup.later(casting.update, dtype=casting.get("dtype"))


def default_name(kind: type) -> str:
    return to_snake_case(kind.__name__)


def get_mask(array: Any) -> Any:
    return getattr(array, "_keras_mask", None)


def set_mask(array: Any, mask: Any) -> None:
    array._keras_mask = mask


def logits_wrap(make: Callable[[Any], Any]) -> Wrap:
    """Wrap the function in which a cross-entropy looks for the logits behind its probabilities."""
    return backend, "_get_logits", make


def rnn_wrap(make: Callable[[Any], Any]) -> Wrap:
    """Wrap the function behind every recurrent layer."""
    return backend, "rnn", make
