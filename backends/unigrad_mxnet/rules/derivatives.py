"""Each simple operator's pullback, written with forward operators, so that it can be differentiated again.

Most of MXNet's backward operators have no derivative, and some of those that have one have a wrong one.
At a kink these rules choose as MXNet's do.
"""

import math
from collections.abc import Callable
from typing import Any

from unigrad_mxnet import namespace as xp
from unigrad_mxnet import private
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules.table import Table
from unigrad_mxnet.rules.windows import Geometry, fold, unfold
from unigrad_mxnet.runtime.operators import (
    RESHAPES,
    arange,
    cast,
    constant,
    full_like,
    op,
    permutation,
    reduced_axes,
    reshape,
)
from unigrad_mxnet.runtime.tape import Node

# `(node, position of the input, cotangent) -> gradient`, or `None` for options that the rule does not cover.
Rule = Callable[[Node, int, Any], Array | None]
_DERIVATIVES = Table[Rule]()
_SPLITS = ("SliceChannel", "_split_v2")  # Their rule gets a list of cotangents.


def pull_back(node: Node, position: int, gs: list[Array | None]) -> Array | None:
    """The gradient of one input, from the outputs' cotangents. `None` if no rule covers the node."""
    if node.op in _SPLITS:
        filled = [full_like(y, 0) if g is None else g for y, g in zip(node.outputs, gs, strict=True)]
        return _DERIVATIVES[node.op](node, position, filled)
    return _DERIVATIVES[node.op](node, position, gs[0]) if node.op in _DERIVATIVES else None


def _gaussian(x: Array) -> Array:
    return xp.exp(x * x * -0.5) / math.sqrt(2 * math.pi)


# `(x, y, node.get) -> dy/dx`
SLOPES: dict[str, Callable[[Array, Array, Any], Any]] = {
    **dict.fromkeys(["sign", "round", "rint", "floor", "ceil", "trunc", "fix"], lambda x, y, get: 0),
    **dict.fromkeys(
        ["_plus_scalar", "_minus_scalar", "_mod_scalar", "_contrib_round_ste", "_contrib_sign_ste"], lambda x, y, get: 1
    ),
    **dict.fromkeys(["negative", "_rminus_scalar"], lambda x, y, get: -1),
    **dict.fromkeys(["_mul_scalar", "_contrib_gradientmultiplier"], lambda x, y, get: get("scalar")),
    **dict.fromkeys(["reciprocal", "_rdiv_scalar"], lambda x, y, get: -y / x),
    "_div_scalar": lambda x, y, get: 1 / get("scalar") if get("scalar") else math.inf,
    "_power_scalar": lambda x, y, get: _power_slope(x, get("scalar")),
    "_rpower_scalar": lambda x, y, get: y * xp.log(full_like(y, get("scalar"), (1,))),
    "_maximum_scalar": lambda x, y, get: x >= get("scalar"),
    "_minimum_scalar": lambda x, y, get: x <= get("scalar"),
    "_hypot_scalar": lambda x, y, get: x / y,
    "clip": lambda x, y, get: x == y,
    "abs": lambda x, y, get: op("sign", x),
    "square": lambda x, y, get: 2 * x,
    "sqrt": lambda x, y, get: 0.5 / y,
    "rsqrt": lambda x, y, get: -0.5 * y / x,
    "cbrt": lambda x, y, get: 1 / (3 * y * y),
    "rcbrt": lambda x, y, get: y / (-3 * x),
    "exp": lambda x, y, get: y,
    "expm1": lambda x, y, get: xp.exp(x),
    "log": lambda x, y, get: 1 / x,
    "log2": lambda x, y, get: 1 / math.log(2) / x,
    "log10": lambda x, y, get: 1 / math.log(10) / x,
    "log1p": lambda x, y, get: 1 / (1 + x),
    "sin": lambda x, y, get: xp.cos(x),
    "cos": lambda x, y, get: -xp.sin(x),
    "tan": lambda x, y, get: 1 + y * y,
    "sinh": lambda x, y, get: op("cosh", x),
    "cosh": lambda x, y, get: op("sinh", x),
    "tanh": lambda x, y, get: 1 - y * y,
    "arcsin": lambda x, y, get: op("rsqrt", 1 - x * x),
    "arccos": lambda x, y, get: -op("rsqrt", 1 - x * x),
    "arctan": lambda x, y, get: 1 / (1 + x * x),
    "arcsinh": lambda x, y, get: op("rsqrt", x * x + 1),
    "arccosh": lambda x, y, get: op("rsqrt", x * x - 1),
    "arctanh": lambda x, y, get: 1 / (1 - x * x),
    "degrees": lambda x, y, get: 180 / math.pi,
    "radians": lambda x, y, get: math.pi / 180,
    "erf": lambda x, y, get: xp.exp(-x * x) * (2 / math.sqrt(math.pi)),
    "erfinv": lambda x, y, get: xp.exp(y * y) * (math.sqrt(math.pi) / 2),
    "relu": lambda x, y, get: x > 0,
    "sigmoid": lambda x, y, get: y * (1 - y),
    "softrelu": lambda x, y, get: op("sigmoid", x),
    "softsign": lambda x, y, get: (1 + xp.abs(x)) ** -2,
    "hard_sigmoid": lambda x, y, get: (y > 0) * (y < 1) * get("alpha", 0.2),
    "smooth_l1": lambda x, y, get: xp.clip(x * get("scalar", 1) ** 2, -1, 1),
    "leaky": lambda x, y, get: (x > 0) + (x <= 0) * get("slope", 0.25),
    "elu": lambda x, y, get: xp.where(x > 0, 1, y + get("slope", 0.25)),
    "gelu": lambda x, y, get: 0.5 + 0.5 * op("erf", x / math.sqrt(2)) + x * _gaussian(x),
}


def _power_slope(x: Array, power: float) -> Any:
    return power * x ** (power - 1) if power not in (0, 1) else power


@_DERIVATIVES.register(*SLOPES, "Activation", "LeakyReLU")
def _elementwise(node: Node, position: int, g: Array) -> Array:
    name = node.get("act_type", "leaky" if node.op == "LeakyReLU" else node.op)
    slope = SLOPES[name](node.inputs[0], node.outputs[0], node.get)
    return g if isinstance(slope, int) and slope == 1 else g * slope


@_DERIVATIVES.register("_contrib_div_sqrt_dim")
def _scaled_by_width(node: Node, position: int, g: Array) -> Array:
    return op(node.op, g)


# `(a, b, y, g) -> gradient`, for each operand
_BINARY: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "add": (lambda a, b, y, g: g, lambda a, b, y, g: g),
    "sub": (lambda a, b, y, g: g, lambda a, b, y, g: -g),
    "mul": (lambda a, b, y, g: g * b, lambda a, b, y, g: g * a),
    "div": (lambda a, b, y, g: g / b, lambda a, b, y, g: -g * y / b),
    "power": (lambda a, b, y, g: g * b * a ** (b - 1), lambda a, b, y, g: g * y * xp.log(a)),
    "maximum": (lambda a, b, y, g: g * (a >= b), lambda a, b, y, g: g * (a < b)),
    "minimum": (lambda a, b, y, g: g * (a <= b), lambda a, b, y, g: g * (a > b)),
    "hypot": (lambda a, b, y, g: g * a / y, lambda a, b, y, g: g * b / y),
    "mod": (lambda a, b, y, g: g, lambda a, b, y, g: -g * op("floor", a / b)),
}
BINARY = [form.format(name) for name in _BINARY for form in ("broadcast_{}", "elemwise_{}", "_{}")]


def _unbroadcast(g: Array, like: Array) -> Array:
    shape, wide = like.shape, g.shape
    padded = (1,) * (len(wide) - len(shape)) + shape
    return reshape(xp.sum(g, axis=tuple(a for a, size in enumerate(padded) if size != wide[a])), shape)


@_DERIVATIVES.register(*BINARY)
def _binary(node: Node, position: int, g: Array) -> Array:
    gradient = _BINARY[node.op.rpartition("_")[2]][position](*node.inputs, node.outputs[0], g)
    return _unbroadcast(gradient, node.inputs[position])


@_DERIVATIVES.register("broadcast_to", "broadcast_axis", "broadcast_like", "add_n")
def _broadcast(node: Node, position: int, g: Array) -> Array:
    return _unbroadcast(g, node.inputs[position])


@_DERIVATIVES.register("where")
def _where(node: Node, position: int, g: Array) -> Array:
    condition, zeros = node.inputs[0], full_like(g, 0)
    return op("where", condition, g, zeros) if position == 1 else op("where", condition, zeros, g)


@_DERIVATIVES.register("Cast", "amp_cast", "_copyto")
def _cast(node: Node, position: int, g: Array) -> Array:
    return cast(g.as_in_context(node.inputs[0].ctx), node.inputs[0].dtype)


@_DERIVATIVES.register(*RESHAPES)
def _reshape(node: Node, position: int, g: Array) -> Array:
    return reshape(g, node.inputs[0].shape)


@_DERIVATIVES.register("transpose", "SwapAxis")
def _transpose(node: Node, position: int, g: Array) -> Array:
    order = permutation(node)
    return xp.permute_dims(g, [order.index(axis) for axis in range(len(order))])


@_DERIVATIVES.register("Concat", "_rnn_param_concat", "stack")
def _join(node: Node, position: int, g: Array) -> Array:
    axis = (node.get("axis", 0) if node.op == "stack" else node.get("dim", 1)) % g.ndim
    sizes = [1 if node.op == "stack" else x.shape[axis] for x in node.inputs[: position + 1]]
    part = op("slice_axis", g, axis=axis, begin=sum(sizes[:-1]), end=sum(sizes))
    return reshape(part, node.inputs[position].shape)


@_DERIVATIVES.register(*_SPLITS)
def _split(node: Node, position: int, gs: list[Array]) -> Array:
    shape = node.inputs[0].shape
    axis = node.get("axis", 1) % len(shape)
    return xp.concat([reshape(g, (*shape[:axis], -1, *shape[axis + 1 :])) for g in gs], axis=axis)


@_DERIVATIVES.register("sum", "mean", "max", "min", "norm")
def _reduction(node: Node, position: int, g: Array) -> Array:
    (x,), shape = node.inputs, node.inputs[0].shape
    axes = reduced_axes(node.attrs, len(shape))
    g, y = (reshape(v, [1 if a in axes else size for a, size in enumerate(shape)]) for v in (g, node.outputs[0]))
    if node.op in ("max", "min"):
        return g * (x == y)
    if node.op == "norm":
        g, y = cast(g, x.dtype), cast(y, x.dtype)
        return g * op("sign", x) if node.get("ord", 2) == 1 else g / y * x
    return xp.broadcast_to(g * (g.size / x.size) if node.op == "mean" else g, shape)


@_DERIVATIVES.register("softmax", "softmin", "log_softmax")
def _softmax(node: Node, position: int, g: Array) -> Array:
    y, axis = node.outputs[0], node.get("axis", -1)
    if node.op == "log_softmax":
        gradient = g - xp.exp(y) * xp.sum(g, axis=axis, keepdims=True)
    else:
        gradient = y * (g - xp.sum(g * y, axis=axis, keepdims=True))
    divisor = (node.get("temperature") or 1) * (-1 if node.op == "softmin" else 1)
    return cast(gradient if divisor == 1 else gradient / divisor, node.inputs[0].dtype)


@_DERIVATIVES.register("FullyConnected")
def _dense(node: Node, position: int, g: Array) -> Array:
    x, weight, *_ = node.inputs
    rows = reshape(g, (-1, weight.shape[0]))
    if position == 0:
        return reshape(xp.matmul(rows, weight), x.shape)
    if position == 1:
        return xp.matmul(xp.matrix_transpose(rows), reshape(x, (-1, weight.shape[1])))
    return reshape(xp.sum(rows, axis=0), node.inputs[2].shape)


def as_matrices(node: Node) -> list[tuple[int, ...]]:
    """The shapes in which `dot` or `batch_dot` takes its operands, before it transposes them."""
    a, b = (x.shape for x in node.inputs)
    if node.op == "batch_dot":
        return [(math.prod(shape[:-2]), *shape[-2:]) for shape in (a, b)]
    first, last = node.get("transpose_a", False), node.get("transpose_b", False)
    return [
        (a[0], math.prod(a[1:])) if first else (math.prod(a[:-1]), a[-1]),
        (math.prod(b[:-1]), b[-1]) if last else (b[0], math.prod(b[1:])),
    ]


@_DERIVATIVES.register("dot", "batch_dot")
def _product(node: Node, position: int, g: Array) -> Array:
    a, b = map(reshape, node.inputs, as_matrices(node))
    left, right = bool(node.get("transpose_a", False)), bool(node.get("transpose_b", False))
    g = reshape(g, (*a.shape[:-2], a.shape[-1 if left else -2], -1))
    if position == 0:
        x, y, flags = (b, g, (right, True)) if left else (g, b, (False, not right))
    else:
        x, y, flags = (g, a, (True, left)) if right else (a, g, (not left, False))
    return reshape(op(node.op, x, y, transpose_a=flags[0], transpose_b=flags[1]), node.inputs[position].shape)


@_DERIVATIVES.register("im2col")
def _unfold(node: Node, position: int, g: Array) -> Array:
    return fold(g, node.inputs[0].shape[2:], Geometry.of(node))


@_DERIVATIVES.register("col2im")
def _fold(node: Node, position: int, g: Array) -> Array:
    return unfold(g, Geometry.of(node))


@_DERIVATIVES.register(private.SCATTER_ADD, "scatter_nd")
def _scatter(node: Node, position: int, g: Array) -> Array | None:
    return reshape(op("gather_nd", g, node.inputs[1]), node.inputs[0].shape) if position == 0 else None


def row_indices(node: Node, indices: Array, size: int) -> Array:
    """The rows that `take` or `Embedding` reads."""
    indices = constant("Cast", indices, dtype="int32")
    if node.get("mode") == "wrap":
        return constant("_mod_scalar", indices, scalar=size)
    return xp.minimum(xp.maximum(indices, 0), size - 1)


@_DERIVATIVES.register("Embedding")
def _embedding(node: Node, position: int, g: Array) -> Array:
    indices, table = node.inputs
    rows = reshape(row_indices(node, indices, table.shape[0]), (1, -1))
    return op(private.SCATTER_ADD, reshape(g, (-1, table.shape[1])), rows, shape=table.shape)


@_DERIVATIVES.register(
    *["slice", "slice_axis", "slice_like", "take", "pick", "gather_nd", "tile", "repeat", "reverse", "diag"],
    *["Pad", "UpSampling", "depth_to_space", "space_to_depth", "_linalg_extractdiag"],
    *["SequenceMask", "SequenceLast", "SequenceReverse"],
)
def _selection(node: Node, position: int, g: Array) -> Array | None:
    """Each output is a copy of one input. The operator itself says of which, when it runs on their numbers."""
    x, *rest = node.inputs
    if position or (node.op == "UpSampling" and rest):
        return None
    fills = {key: 0 for key in ("constant_value", "value") if key in node.attrs}  # 0 stands for no input.
    numbers = reshape(arange(x.size, x.ctx, "float64") + 1, x.shape)
    sources = cast(constant(node.op, numbers, *rest, **node.attrs | fills), "int32")
    total = op(private.SCATTER_ADD, reshape(g, (-1,)), reshape(sources, (1, -1)), shape=(x.size + 1,))
    return reshape(op("slice_axis", total, axis=0, begin=1, end=None), x.shape)
