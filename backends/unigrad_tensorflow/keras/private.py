"""Every private Keras API that unigrad uses, and why."""

import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import keras
from keras.src import backend as keras_backend
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils.naming import to_snake_case
from keras.src.utils.tracking import TrackedDict, TrackedList

from unigrad import cleanup
from unigrad_tensorflow.patches import Wrap

# The three classes are those whose pickling `pickling.py` replaces.
__all__ = ["KerasSaveable", "TrackedDict", "TrackedList", "get_keras_mask", "get_stateless_scope", "set_keras_mask"]

# The method in which a layer finds the `training` that it inherits. No public way reaches a layer that
# the user's own function calls.
CONTEXT_METHOD = "_get_call_context"


def with_training(native: Any, training: Callable[[], bool | None]) -> Callable[[], Any]:
    """A `CONTEXT_METHOD` that acts as if an enclosing layer had been called with `training`."""

    def get_call_context() -> Any:
        context = native()
        if context.get_value("training") is None:
            context.set_value("training", training())
        return context

    return get_call_context


# The method in which a layer makes its weights. A stateless scope would refuse some, and put off the rest.
BUILD_METHOD = "_maybe_build"


def with_real_variables(native: Any) -> Callable[..., Any]:
    """A `BUILD_METHOD` that runs outside a scope that is `building`. Keras's own, for tracing, must stay."""

    def maybe_build(*args: Any) -> None:
        scope = get_stateless_scope()
        if getattr(scope, "building", False):
            global_state.set_global_attribute("stateless_scope", None)
        try:
            native(*args)
        finally:
            global_state.set_global_attribute("stateless_scope", scope)

    return maybe_build


def own_losses(layer: Any) -> list[Any]:
    """The list behind `add_loss`."""
    return layer._losses


def added_loss(layer: Any, loss: Any) -> bool:
    """Whether a loss that a stateless scope collected came from this layer."""
    return id(loss) in layer._loss_ids


def children(layer: Any) -> list[Any]:
    """Only a `Model` lists its layers in public."""
    return layer._layers


def own_variables(layer: Any) -> Iterator[tuple[Any, Any, str]]:
    """`(variable, its holder, kind)`. The public lists mix frozen weights with statistics, and all depths."""
    for variable in layer._trainable_variables:
        yield variable, variable, "weight"
    for variable in layer._non_trainable_variables:
        yield variable, variable, "state"
    if isinstance(layer, keras.layers.RNN) and layer.states is not None:  # Keras lists these nowhere.
        for variable in keras.tree.flatten(layer.states):
            yield variable, variable, "state"
    for generator in layer._seed_generators:
        yield generator.state, generator, "random"


def own_metrics(layer: Any) -> list[Any]:
    return layer._metrics


def stored_value(variable: Any) -> Any:
    """The backend's array, which `.value` hides behind a scope or a cast."""
    return variable._value


def assign_past_scope(variable: Any, value: Any) -> None:
    variable._direct_assign(value)


def has_run(layer: Any) -> bool:
    """`built` can be true of a model whose layers still wait for their first input."""
    return layer._called


def default_name(kind: type) -> str:
    return to_snake_case(kind.__name__)


def keep_masks(old: Any, new: Any) -> None:
    """A mask travels as a hidden attribute of its tensor, which a replacement lacks."""
    for before, after in zip(keras.tree.flatten(old), keras.tree.flatten(new), strict=False):
        if after is not before and (mask := get_keras_mask(before)) is not None:
            set_keras_mask(after, mask)


def operation_wraps(conv: Callable[[Any], Any], rnn: Callable[[Any], Any]) -> list[Wrap]:
    """Wrap the functions behind every convolutional and every recurrent layer."""
    return [(keras_backend.ops.nn, "conv", conv), (keras_backend.rnn, "rnn", rnn)]


def logits_wrap(make: Callable[[Any], Any]) -> Wrap:
    """Wrap the function in which a cross-entropy on TensorFlow looks for the logits behind its probabilities."""
    return sys.modules["keras.src.backend.tensorflow.ops.nn"], "_get_logits", make


def in_double(loss: Any) -> Any:
    """A twin of a `Loss` that computes in float64, unless it was given a dtype."""
    if getattr(loss, "_initial_dtype", None) is not None:
        return loss
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), _dtype="float64", _dtype_policy=keras.DTypePolicy("float64"))
    return twin


def keep_thread_state() -> None:
    """Until the block ends. Keras's own scopes stay open if an interrupt comes as they begin or end."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    scopes = {name: state.get(name) for name in _SCOPES} | {
        "name_scope_stack": [*(state.get("name_scope_stack") or ())]
    }
    cleanup.later(state.update, scopes)


_SCOPES = ("stateless_scope", "symbolic_scope", "autocast_scope", "current_call_ctx")


def is_remat(value: Any) -> bool:
    """Whether `keras.remat` made this on JAX."""
    inner = getattr(value, "__closure__", None) if isinstance(value, FunctionType) else None
    return any(
        getattr(getattr(cell.cell_contents, "__code__", None), "co_name", "") == "fun_remat" for cell in inner or ()
    )


def remat_wrap(make: Callable[[Any], Any]) -> Wrap:
    """Wrap the function behind `RematScope`."""
    return keras_backend.ops, "remat", make


def call_parameters(layer: Any) -> Any:
    """`inspect.signature(layer.call).parameters`, which Keras has worked out already."""
    return layer._call_signature.parameters
