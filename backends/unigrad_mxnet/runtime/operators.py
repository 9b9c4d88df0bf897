"""Runs one operator, as it is, and puts it on the tape."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.session import current, recording, session
from unigrad_mxnet.runtime.tape import Attrs, Node, Shape, Tape, attribute

_is_recording, _set_training = mx.autograd.is_recording, mx.autograd.set_training
_DTYPE_NAMES: dict[Any, str] = {np.float32: "float32", np.float64: "float64", "bfloat16": "bfloat16"}
# They keep the elements of their first operand, in their order.
RESHAPES = ("Reshape", "Flatten", "expand_dims", "squeeze", "reshape_like", "_copy")
# They run Python, or the shape of their result depends on the values.
_UNREPEATABLE = {"Custom", "_contrib_boolean_mask"}


def in_call() -> bool:
    return session.thread == threading.get_ident()


def tape() -> Tape | None:
    return session.tape if session.tape is not None and in_call() else None


def misreads_views(name: str, attrs: Attrs) -> bool:
    """On a view, oneDNN runs only the backward pass of these, which then reads what no forward pass wrote."""
    return name == "LRN" or (name == "Pooling" and attrs.get("pool_type", "max") == "max")


def emit(name: str, inputs: Sequence[Array], attrs: Attrs, out: Any = None) -> list[Array]:
    """Run an operator whose attributes say all about its mode.

    It runs in training mode, as only then do max pooling, LRN and RNN keep what their backward passes read.
    """
    if name in session.lowering and out is None and in_call():
        lowered = session.lowering[name](Node(name, list(inputs), attrs, [], _is_recording()))
        if lowered is not None:
            return lowered
    if misreads_views(name, attrs) and not private.is_whole(inputs[0]):
        inputs = [op("_copy", inputs[0]), *inputs[1:]]
    training = _set_training(True)
    try:
        if name == "Custom":
            _set_training(training)
        outputs = private.invoke(name, inputs, attrs, out)
    finally:
        _set_training(training)
    if in_call():
        session.operators.add(name)
        if out is None:
            private.label_fresh(outputs, session.call)
        if session.tape is not None:
            _note(session.tape, name, inputs, attrs, outputs, out is not None)
    return outputs


def _note(tape: Tape, name: str, inputs: Sequence[Array], attrs: Attrs, outputs: list[Array], given: bool) -> None:
    if given:
        # Filling a new array, as `astype` and `copy` do, is no write that anyone can tell.
        if any(id(o) in tape.seen or any(o is i for i in inputs) for o in current(outputs)):
            tape.effects.append("writes to an array in place")
        if name == "_copyto" and inputs[0].ctx != outputs[0].ctx:
            tape.effects.append("moves an array to another context")
        elif name == "_copyto":
            name, attrs = "Cast", {"dtype": dtype_of(outputs[0])}
    if name in _UNREPEATABLE:
        tape.effects.append(f"uses {name}")
    tape.add(name, inputs, attrs, outputs, _is_recording())


def op(name: str, /, *inputs: Array, **attrs: Any) -> Array:
    return emit(name, inputs, attrs)[0]


def cut(array: Array) -> Array:
    """The same memory, without history."""
    alias = private.detach(array)
    if isinstance(array, mx.np.ndarray):
        alias = alias.as_np_ndarray()
    if on := tape():
        on.add("BlockGrad", [array], {}, [alias], False)
    return alias


def constant(name: str, /, *inputs: Array, **attrs: Any) -> Array:
    with recording(False):
        return emit(name, inputs, attrs)[0]


def reshape(array: Array, shape: Sequence[int]) -> Array:
    """A view. Sizes are literal, but for one -1."""
    shape, old = _storable(shape), array.shape
    if shape == old:
        return array
    if 0 in old:
        return full(tuple(max(size, 0) for size in shape), 0, array.dtype, array.ctx)
    if -1 not in shape and math.prod(shape) != math.prod(old):
        raise ValueError(f"An array of shape {old} cannot take the shape {shape}.")
    result = private.view(array, shape)
    if on := tape():
        on.add("Reshape", [array], {"shape": shape}, [result], _is_recording())
    return result


def _storable(shape: Sequence[int] | int) -> Shape:
    """An NDArray has at least one axis, unless NumPy semantics are on."""
    if isinstance(shape, int | np.integer):
        return (int(shape),)
    return tuple(map(int, shape)) or (() if mx.util.is_np_array() else (1,))


def dtype_of(array: Array) -> str:
    return dtype_name(array.dtype)


def dtype_name(dtype: Any) -> str:
    if name := _DTYPE_NAMES.get(dtype):
        return name
    dtype = np.dtype(dtype)
    return dtype.names[0] if dtype.names else dtype.name


def is_float(array: Array) -> bool:
    return "float" in dtype_of(array)


def cast(array: Array, dtype: Any) -> Array:
    name = dtype_name(dtype)
    if name == dtype_of(array):
        return array
    return (op if "float" in name else constant)("Cast", array, dtype=name)


def full(shape: Sequence[int] | int, value: float, dtype: Any, ctx: Any) -> Array:
    shape, dtype, ctx = _storable(shape), dtype_name(dtype), ctx or mx.current_context()
    if 0 in shape:
        with mx.np_shape(True):  # Otherwise a size of 0 means "unknown".
            return private.invoke("_zeros", [], {"shape": shape, "dtype": dtype, "ctx": ctx})[0]
    return constant("_full", shape=shape, value=value, dtype=dtype, ctx=ctx)


def full_like(array: Array, value: float, shape: Sequence[int] | None = None) -> Array:
    return full(array.shape if shape is None else shape, value, array.dtype, array.ctx)


def arange(size: int, ctx: Any, dtype: str = "int32") -> Array:
    return constant("_arange", start=0, stop=size, dtype=dtype, ctx=ctx)


def reduced_axes(attrs: Attrs, rank: int) -> tuple[int, ...]:
    """The axes that `sum` and its like reduce."""
    axis = attribute(attrs, "axis")
    if axis is None or axis in ((), []):
        return tuple(range(rank))
    named = {a % rank for a in np.ravel(axis).tolist()}
    return tuple(a for a in range(rank) if (a in named) != bool(attribute(attrs, "exclude", False)))


def permutation(node: Node) -> list[int]:
    """Where `transpose` or `SwapAxis` takes each axis of its result from."""
    rank = node.inputs[0].ndim
    order = list(range(rank))
    if node.op == "transpose":
        return [int(axis) % rank for axis in np.ravel(node.get("axes") or order[::-1])]
    first, second = node.get("dim1", 0), node.get("dim2", 0)
    order[first], order[second] = order[second], order[first]
    return order
