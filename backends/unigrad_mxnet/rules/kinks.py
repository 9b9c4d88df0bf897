"""Repairs of the gradient where values tie or a sign changes."""

import math
from typing import Any

from unigrad_mxnet import private
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import constant, cut, emit, is_float, op, reduced_axes
from unigrad_mxnet.runtime.session import recording
from unigrad_mxnet.runtime.tape import Attrs, attribute

EXTREMES = ("max", "min", "_np_max", "_np_min")
ABSOLUTES = ("abs", "_npi_absolute")
_SIDE = "unigrad_side"  # The slope at zero that a node of a parsed graph is to have.


def extreme(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Natively each of the tied elements gets the whole gradient. Here they share it."""
    (x,) = inputs
    if not (mx.autograd.is_recording() and is_float(x) and x.size > 1 and reduced_axes(attrs, x.ndim)):
        return emit(name, inputs, attrs)
    y = op(name, x, **attrs | {"keepdims": True})
    with recording(False):
        count = op("sum", op("broadcast_equal", x, y), axis=reduced_axes(attrs, x.ndim), keepdims=True)
        count, finite = op("_maximum_scalar", count, scalar=1), op("_lesser_scalar", op("abs", y), scalar=math.inf)
    # The share has the gradient. The result keeps the exact value, which an infinite or NaN share is already.
    share = op("elemwise_div", y, count)
    exact = op("broadcast_add", cut(y), op("broadcast_sub", share, cut(share)))
    return emit(name, [op("where", finite, exact, share)], attrs)  # This only drops the axes.


def pooling_v1(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """It too gives every tied maximum the whole gradient. `Pooling` gives it to one, but does not pad with zeros."""
    (x,) = inputs
    if attrs.get("pool_type", "max") != "max":
        return emit(name, inputs, attrs)
    if any(pad := attribute(attrs, "pad") or ()) and not attribute(attrs, "global_pool", False):
        x = op("Pad", x, mode="constant", pad_width=(0, 0, 0, 0, *(size for size in pad for _ in range(2))))
    return emit("Pooling", [x], {key: value for key, value in attrs.items() if key != "pad"})


def absolute(name: str, inputs: list[Array], attrs: Attrs) -> list[Array]:
    """Gluon builds smooth losses from `relu` and `abs`, whose kinks cancel only if both take the same side at zero."""
    side = attrs.get(_SIDE) or _side_in_a_loss()
    if not side:
        return emit(name, inputs, attrs)
    positive = constant("_greater_equal_scalar" if side > 0 else "_greater_scalar", *inputs, scalar=0)
    signs = constant("_minus_scalar", constant("_mul_scalar", positive, scalar=2), scalar=1)
    return [op("elemwise_mul", *inputs, signs)]


def _side_in_a_loss() -> int:
    """`relu(x)` takes the left side. With `pos_weight` the sigmoid loss has `relu(-x)`, which takes the right."""
    arguments = private.arguments_of_smooth_loss()
    return 0 if arguments is None else -1 if arguments.get("pos_weight") is None else 1


def smooth_losses(nodes: list[dict[str, Any]]) -> None:
    """The same for a hybridized or exported graph, in which only their operators show these losses."""

    def operand(node: Any, kinds: tuple[str, ...], position: int = 0) -> Any:
        """`None` unless the node is one of these operators."""
        if not node or node.get("attrs", {}).get("act_type", node["op"]) not in kinds:
            return None
        return nodes[node["inputs"][position][0]]

    def negated(node: Any) -> Any:
        x = operand(node, ("_mul_scalar", "_npi_multiply_scalar"))
        return x if x and float(node["attrs"]["scalar"]) == -1 else None

    adds, rectifiers = ("elemwise_add", "_npi_add"), ("relu", "_npx_relu")
    for node in nodes:
        if operand(inner := operand(node, ("square",)), ABSOLUTES):  # Huber's, whose second derivative it would lose.
            node["inputs"] = inner["inputs"]
        first, second = operand(node, adds), operand(node, adds, 1)
        plain = operand(operand(first, ("elemwise_sub", "_npi_subtract")), rectifiers), second, -1
        weighted = negated(operand(second, rectifiers)), first, 1
        for x, softplus, side in (plain, weighted):
            if x and operand(inner := negated(operand(softplus, ("softrelu",))), ABSOLUTES) is x:
                inner["attrs"] = {_SIDE: side}
