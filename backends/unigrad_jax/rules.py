"""Which operations on a parameter have a factored gradient, and how to describe each as a tap."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from unigrad.contract.backend import Array
from unigrad.contract.taps import Contraction, Convolution, Lookup, Tap, View, Window

# `(the other operand, the output's cotangent) -> tap`, with the leading axes that a tap has.
Describe = Callable[[Array, Array], Tap]

_RESHAPES = (primitives.reshape_p, primitives.squeeze_p, primitives.broadcast_in_dim_p)


def _holds(view: View, dtype: Any) -> bool:
    """Whether factors of this dtype lose nothing as the parameter's dtype. A view may have a narrower one."""
    own = view.parameter.dtype
    return dtype == own or (jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < own.itemsize)


def follow(equation: Any, view: View) -> View | None:
    """The view that an operation makes of its only operand."""
    primitive, params, result = equation.primitive, equation.params, equation.outvars[0].aval
    if primitive is primitives.transpose_p:
        return view._replace(axes=tuple(view.axes[axis] for axis in params["permutation"]))
    if primitive in (primitives.copy_p, primitives.convert_element_type_p):
        return view if _holds(view, result.dtype) else None
    if primitive in _RESHAPES and view.in_order and result.size == math.prod(view.shape):
        transposes = primitive is primitives.reshape_p and params["dimensions"] is not None
        return None if transposes else view.reshaped(result.shape)
    return None


def match(equation: Any, operand: int, view: View) -> Describe | None:
    """How to describe an operation with two operands, one of them the view, if a rule covers it."""
    rule = _RULES.get(equation.primitive)
    if rule is None or not jnp.issubdtype(view.parameter.dtype, jnp.floating):
        return None
    return rule(equation, operand, view) if _holds(view, equation.outvars[0].aval.dtype) else None


def _contraction(equation: Any, operand: int, view: View) -> Describe | None:
    other = equation.invars[1 - operand].aval
    if not _holds(view, other.dtype):
        return None
    summed, batched = equation.params["dimension_numbers"]
    letters = iter(string.ascii_letters)
    left, right = ([next(letters) for _ in var.aval.shape] for var in equation.invars)
    for i, j in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        right[j] = left[i]
    output = [left[i] for i in batched[0]] + [x for x in left if x not in right] + [x for x in right if x not in left]
    labels, weight = (left, right) if operand else (right, left)
    text = view.equation(f"{''.join(labels)},{''.join(weight)}->{''.join(output)}", other.shape)
    dtype = view.parameter.dtype
    return None if text is None else lambda a, g: Contraction(a.astype(dtype), g.astype(dtype), text)


def _convolution(equation: Any, operand: int, view: View) -> Describe | None:
    params = equation.params
    padding = tuple((int(before), int(after)) for before, after in params["padding"])
    if operand != 1 or params["batch_group_count"] != 1 or set(params["lhs_dilation"]) != {1}:
        return None
    if min(map(min, padding)) < 0:
        return None
    # Each lists the axes in the order (batch or outputs, channels, *space).
    images, kernel, output = params["dimension_numbers"]
    stored, rank = [view.axes[axis] for axis in kernel], len(kernel)
    channels_last = stored == [rank - 1, rank - 2, *range(rank - 2)]
    if not channels_last and stored != list(range(rank)):
        return None
    window = Window(
        kernel=tuple(view.shape[axis] for axis in stored[2:]),
        stride=tuple(params["window_strides"]),
        dilation=tuple(params["rhs_dilation"]),
        padding=padding,
        groups=params["feature_group_count"],
        channels_last=channels_last,
    )

    def laid_out(array: Array, axes: Sequence[int]) -> Array:
        order = (axes[0], *axes[2:], axes[1]) if channels_last else axes
        return _arranged(array, order).astype(view.parameter.dtype)

    return lambda a, g: Convolution(laid_out(a, images), laid_out(g, output), window)


def _lookup(equation: Any, operand: int, view: View) -> Describe | None:
    params, shape = equation.params, view.parameter.shape
    numbers = params["dimension_numbers"]
    whole_rows = view.as_stored and params["slice_sizes"] == (1, *shape[1:])
    if operand != 0 or len(shape) < 2 or not whole_rows or numbers.operand_batching_dims:
        return None
    if 0 not in numbers.start_index_map:
        return None
    rank = equation.outvars[0].aval.ndim
    order = (*(axis for axis in range(rank) if axis not in numbers.offset_dims), *numbers.offset_dims)
    largest = [shape[0] - 1 if axis == 0 else 0 for axis in numbers.start_index_map]

    def describe(starts: Array, g: Array) -> Tap:
        starts = starts.astype(jnp.int32) if starts.dtype.itemsize < 4 else starts
        rows = starts[..., numbers.start_index_map.index(0)]
        g = _arranged(g, order).reshape(*g.shape[:2], *rows.shape[1:], *shape[1:]).astype(view.parameter.dtype)
        if params["mode"] != lax.GatherScatterMode.CLIP:  # The other modes drop the gradient of a bad index.
            inside = jnp.all((starts >= 0) & (starts <= jnp.asarray(largest, starts.dtype)), axis=-1)
            g = jnp.where(jnp.expand_dims(inside, (1, *range(1 - len(shape), 0))), g, 0)
        return Lookup(jnp.clip(rows, 0, shape[0] - 1).astype(jnp.int32), g)

    return describe


def _arranged(array: Array, order: Sequence[int]) -> Array:
    """Transposes the last axes."""
    leading = array.ndim - len(order)
    return lax.transpose(array, (*range(leading), *(leading + axis for axis in order)))


_RULES = {
    primitives.dot_general_p: _contraction,
    primitives.conv_general_dilated_p: _convolution,
    primitives.gather_p: _lookup,
}
