"""Elementwise functions with a known slope, through every call that can show it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import unigrad as ug

from ..check import scenario
from ..gaps import KINKS, NEWER_KINKS, REPAIRED_KINKS
from ..kit import Function
from ..reference import OPS, derivative
from ..trial import Trial, require

X = np.array([[1.25, 2.25], [3.0, -0.75]])
Slope = tuple[Callable[[Any, Any], Any], np.ndarray]

SLOPES: dict[str, Slope] = {
    "cut_on_one_path": (lambda m, x: x + m.stop_gradient(x * x), 1 + 0 * X),
    "no_grad_on_one_path": (lambda m, x: x + m.without_grad(lambda x: x * x, x), 1 + 0 * X),
    "custom_rule": (lambda m, x: m.custom_cube(x), 3 * X**2),
    "while_loop": (lambda m, x: m.sine_loop(x), np.cos(np.sin(X)) * np.cos(X)),
    "checkpoint": (lambda m, x: m.checkpoint(m.sin, x * x), 2 * X * np.cos(X * X)),
    "reentrant_checkpoint": (lambda m, x: m.reentrant_checkpoint(m.sin, x * x), 2 * X * np.cos(X * X)),
    "relu_in_place": (lambda m, x: m.relu_in_place(x) * 2, 2.0 * (X > 0)),
    "dead_relu": (lambda m, x: m.relu(-x * x), 0 * X),
    "times_zero": (lambda m, x: x * 0, 0 * X),
    "identity": (lambda m, x: x, 1 + 0 * X),
    "round": (lambda m, x: m.round(x), 0 * X),
    "sign": (lambda m, x: m.sign(x), 0 * X),
    "floor": (lambda m, x: m.floor(x), 0 * X),
}
WAYS = ("input_grad", "jacobian", "jacobian.batched", "jvp", "param_grad", "per_sample_grad")


def call_by(t: Trial, way: str, function: Function, slope: np.ndarray) -> tuple[Any, Callable[[], Any]]:
    """What `way` must give if `function` has this slope at X, and a function that makes the call."""
    x, eye = t.array(X), np.eye(2)
    scaled = ug.Functional(lambda p, x: function(t.ops.mul(x, p["w"])), {"w": t.array([1, 1])})
    ways: dict[str, tuple[Any, ...]] = {
        "input_grad": (slope, ug.input_grad, function, (x,), {}),
        "jacobian": (np.diag(slope.ravel()).reshape(2, 2, 2, 2), ug.jacobian, function, (x,), {}),
        "jacobian.batched": (slope[:, :, None] * eye, ug.jacobian, function, (x,), {"batched": True}),
        "jvp": (slope * X, ug.jvp, function, (x, t.array(X)), {}),
        "param_grad": ({"w": (slope * X).sum(0)}, ug.param_grad, scaled, (x,), {}),
        "per_sample_grad": ({"w": slope * X}, ug.per_sample_grad, scaled, (x,), {}),
    }
    expected, op, model, data, options = ways[way]

    def call() -> Any:
        with t.unchanged(model, data):
            return t.bind(op, model, **options)(*data)

    return expected, call


def _declare(name: str) -> None:
    function, slope = SLOPES[name]

    def check(t: Trial, way: str) -> None:
        expected, call = call_by(t, way, lambda x: function(t.ops, x), slope)
        t.match(call(), expected)

    check.__name__ = name
    scenario(
        "slope",
        each=lambda kit: WAYS if "checkpoint" not in name or hasattr(kit.ops, name) else (),
        prepared=True,
        quick=("input_grad", "jacobian", "jvp", "per_sample_grad"),
    )(check)


for _name in SLOPES:
    _declare(_name)


@scenario("slope", prepared=True)
def wide_and_tall(t: Trial) -> None:
    """`mode="auto"` leans to forward mode for many outputs, and the cut must hold there too."""

    def fan_out(x: Any) -> Any:
        return t.ops.concat(*[x + t.ops.without_grad(lambda x: x * x, x)] * 8)

    t.expect(np.ones((8, 1)), ug.jacobian, fan_out, t.array([3]))
    t.expect(np.full((8, 1), 27), ug.jacobian, lambda x: t.ops.concat(*[t.ops.custom_cube(x)] * 8), t.array([3]))


@scenario("slope", prepared=True)
def product_with_a_zero(t: Trial) -> None:
    x = t.array([[0, 2, 3], [0, 0, 3], [1, 2, 3]])
    t.expect(np.array([[6, 0, 0], [0, 0, 0], [6, 3, 2]]), ug.input_grad, t.ops.prod, x)


_KINKS: dict[str, tuple[Callable[[Any, Any], Any], list[float]]] = {
    "abs": (lambda m, x: m.abs(x), [0]),
    "maximum": (lambda m, x: m.maximum(x, m.stop_gradient(x * 0)), [0]),
    "clip": (lambda m, x: m.clip(x, -1, 1), [1]),
    "tied_maxima": (lambda m, x: m.max(x), [1, 1]),
    "norm": (lambda m, x: m.norm(x), [0, 0]),
}


def _native_slope(t: Trial, name: str, function: Function, x: Any) -> np.ndarray:
    """The framework's own, or what unigrad puts in place of a faulty one."""
    native = t.kit.numpy(t.kit.native_grad(function, x))
    repaired = native.tolist() == REPAIRED_KINKS.get((name, t.kit.name))
    return np.array(KINKS[name][t.kit.name], native.dtype) if repaired else native


@scenario("slope", each=WAYS, prepared=True, quick=("input_grad", "jvp", "per_sample_grad"))
def maximum_of_copies(t: Trial, way: str) -> None:
    """The maxima tie, but the function is smooth, so no convention may show."""

    def function(x: Any) -> Any:
        column = t.ops.reshape(x, (-1, 1))
        return t.ops.reshape(t.ops.max(t.ops.concat(column, column, column)), (-1, 2))

    expected, call = call_by(t, way, function, 1 + 0 * X)
    t.match(call(), expected)


@scenario("slope", each=_KINKS, prepared=True)
def kink(t: Trial, name: str) -> None:
    kinked, at = _KINKS[name]
    function, x = (lambda x: kinked(t.ops, x)), t.array(at)
    native = _native_slope(t, name, function, x)
    if t.kit.name in KINKS[name] and native.tolist() != NEWER_KINKS.get((name, t.kit.name)):
        t.match(native, np.array(KINKS[name][t.kit.name]), numpy=True)
    t.expect(native, ug.input_grad, function, x)


@scenario("slope", each=_KINKS)
def check_grad_names_the_kink(t: Trial, name: str) -> None:
    """Where the framework's choice is not the central difference, the cause is the kink and not the rule."""
    kinked, at = _KINKS[name]
    function, x = (lambda x: kinked(t.ops, x)), t.array(at)
    central = derivative(lambda x: kinked(OPS, x).sum(), np.array(at, float))
    agrees = np.allclose(_native_slope(t, name, function, x), central)
    report = str(ug.check_grad(function, x))
    require("wrong rule" not in report and (agrees or "kink" in report), report)
