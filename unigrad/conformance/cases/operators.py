"""Elementwise, reduction and shape operators, as functions without parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..case import Case, Draw, floats, in_float64
from ..check import cases
from ..nets import Net

ANY, POSITIVE = floats(3, 4), floats(3, 4, low=0.5, high=2)


def _case(name: str, forward: Callable[..., Any], *inputs: Draw, loss: str | None = "mse") -> Case:
    return Case(name, Net(forward), inputs or (ANY,), loss)


def _unary(name: str, values: Draw = ANY) -> Case:
    return _case(name, lambda m, x: getattr(m, name)(x), values)


SMOOTH = [
    *(_unary(name) for name in ("exp", "sin", "tanh", "sigmoid", "softplus", "softmax", "log_softmax")),
    *(_unary(name, POSITIVE) for name in ("log", "sqrt")),
    _case("power", lambda m, x: x**3 - 2 * x),
]
OTHERS = [
    *(_unary(name) for name in ("relu", "abs", "sum", "mean", "max", "prod", "norm")),
    _case("clip", lambda m, x: m.clip(x, -0.5, 0.75)),
    _case("where", lambda m, x: m.where_positive(x, m.sin(x), x * x)),
    _case("split", lambda m, x: m.split(x)[1] * m.sin(m.split(x)[0])),
    _case("reshape", lambda m, x: m.transpose(m.reshape(m.sin(x), (-1, 2, 2)), (0, 2, 1))),
    _case("across_samples", lambda m, x: m.mul(x, m.reshape(m.sum(x, 0), (1, 4)))),
    _case("maximum", lambda m, a, b: m.maximum(a, b), ANY, ANY),
    _case("broadcast", lambda m, a, b: m.div(m.add(a, b), m.mul(b, b)), ANY, floats(3, 1, low=1, high=2)),
    _case("matmul", lambda m, a, b: m.matmul(a, b), floats(3, 2, 4), floats(3, 4, 2)),
    _case("concat", lambda m, a, b: m.sin(m.concat(a, b)), ANY, floats(3, 2)),
]
TWO_OUTPUTS = _case("two_outputs", lambda m, x: (m.sin(x), m.sum(x * x)), loss=None)
TWO_BY_TWO = _case("two_by_two", lambda m, a, b: (a * b, m.sin(a) + b), ANY, ANY, loss=None)
DOUBLE = [in_float64(case) for case in (_unary("tanh"), _unary("softmax"), TWO_BY_TWO)]

FIRST_ORDER = "input_grad jacobian jacobian.reverse jacobian.forward jacobian.batched jvp"
cases("operator", SMOOTH, f"{FIRST_ORDER} hvp", quick="input_grad jacobian")
cases("operator", OTHERS, FIRST_ORDER, quick="input_grad jacobian.batched")
cases("operator", [TWO_OUTPUTS, TWO_BY_TWO, *DOUBLE], FIRST_ORDER, quick="input_grad jacobian jacobian.batched")
