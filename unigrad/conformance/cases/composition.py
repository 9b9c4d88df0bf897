"""Calls inside calls and inside the frameworks' own transforms; layers and `output=`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug

from ..case import direction
from ..check import callable_models, every, scenario
from ..kit import Kit
from ..nets import Net
from ..reference import derivative, hessian_product
from ..trial import Trial
from .factored import RELU_IN_PLACE, USED_TWICE
from .layers import MLP

X = np.array([[0.5, 1.25], [2.0, -0.75]])
INNER = ("input_grad", "jacobian", "jvp", "param_grad", "per_sample_grad")


def _cosine_by(t: Trial, op: str, **options: Any) -> Any:
    """cos(x), as the derivative of sin(x) that a unigrad call finds."""
    m = t.ops

    def cosine(x: Any) -> Any:
        if op == "input_grad":
            return t.bind(ug.input_grad, m.sin, **options)(x)
        if op == "jvp":
            return t.bind(ug.jvp, m.sin, **options)(x, m.stop_gradient(x * 0 + 1))
        flat = m.reshape(x, (-1,))
        if op == "jacobian":
            return m.reshape(m.sum(t.bind(ug.jacobian, m.sin, **options)(flat)), x.shape)
        model = ug.Functional(lambda p, x: m.sin(m.add(x, p["w"])), {"w": t.array(np.zeros(flat.shape))})
        return m.reshape(t.bind(getattr(ug, op), model, **options)(m.reshape(x, (1, -1)))["w"], x.shape)

    return cosine


@scenario("composition", each=INNER, prepared=True)
def nested(t: Trial, op: str) -> None:
    t.match(ug.input_grad(_cosine_by(t, op), t.array(X)), -np.sin(X))


@scenario("composition")
def third_order(t: Trial) -> None:
    t.match(ug.input_grad(lambda x: ug.input_grad(_cosine_by(t, "input_grad"), x), t.array(X)), -np.cos(X))


@scenario("composition", prepared=True)
def hessian(t: Trial) -> None:
    t.expect(np.diag(-np.sin(X[0])), ug.jacobian, lambda x: ug.input_grad(t.ops.sin, x), t.array(X[0]))


@scenario("composition")
def inner_call_closes_over_the_outer_input(t: Trial) -> None:
    """The two derivatives must not be confused: d/dx [x + d/dy sin(x + y)] at y = x."""
    t.expect(
        1 - 2 * np.sin(2 * X), ug.input_grad, lambda x: x + ug.input_grad(lambda y: t.ops.sin(x + y), x), t.array(X)
    )


@scenario("composition", each=INNER, prepared=True)
def create_graph(t: Trial, op: str) -> None:
    t.match(t.kit.native_grad(_cosine_by(t, op, create_graph=True), t.array(X)), -np.sin(X))


@scenario("composition", each=lambda kit: [f"{name}.{op}" for name in kit.transforms for op in INNER], prepared=True)
def inside_a_transform(t: Trial, variant: str) -> None:
    name, _, op = variant.partition(".")
    transformed = t.kit.transforms[name](_cosine_by(t, op))
    for x in (X, 2 * X):
        t.match(t.kit.numpy(transformed(t.array(x))), np.cos(x), numpy=True)


@scenario(
    "composition", each=lambda kit: [f"{name}.{op}" for name in kit.differentiators for op in INNER], prepared=True
)
def inside_native_autograd(t: Trial, variant: str) -> None:
    name, _, op = variant.partition(".")
    t.match(t.kit.numpy(t.kit.differentiators[name](_cosine_by(t, op))(t.array(X))), -np.sin(X), numpy=True)


def compilers(kit: type[Kit]) -> list[str]:
    return [name for name in kit.transforms if name in ("jit", "function", "compile")]


@scenario("composition", each=compilers, flavours=every)
def grads_leave_a_compiled_function(t: Trial, name: str) -> None:
    s = t.build(MLP)
    grads = t.kit.transforms[name](lambda x: ug.param_grad(s.model, x, s.y, loss=MLP.loss))(s.x)
    t.match(grads.numpy(), s.named(s.oracle.param_grad), numpy=True)


@scenario("composition", flavours=callable_models, prepared=True)
def gradient_penalty(t: Trial) -> None:
    s = t.build(replace(MLP, name="critic", loss=None, net=Net(lambda m, x: m.fc2(m.sin(m.fc1(x))), **MLP.net.layers)))
    o, weights = s.oracle, direction(3, 4)

    def penalty(critic: Any, x: Any) -> Any:
        return t.ops.sin(ug.input_grad(critic, x))

    def reference(w: np.ndarray) -> float:
        return np.sin(derivative(lambda x: o.loss(w, (x,)), o.inputs[0], 1e-4)).sum()

    with t.unchanged(s.model):
        t.expect(s.named(derivative(reference, o.weights, 1e-4)), ug.param_grad, ug.Functional(penalty, s.model), s.x)
    curvature = hessian_product(lambda x: o.loss(o.weights, (x,)), o.inputs[0], weights)
    t.expect(curvature, ug.input_grad, lambda x: ug.input_grad(s.model, x), s.x, cotangent=t.array(weights))


@scenario("composition", flavours=every, prepared=True)
def output_names_a_layer(t: Trial) -> None:
    s = t.build(MLP)
    t.expect(s.oracle.layer_jacobian.sum((0, 1)), ug.input_grad, s.model, s.x, output="fc1")


@scenario("composition", flavours=every, prepared=True)
def activation_before_a_write_in_place(t: Trial) -> None:
    s = t.build(replace(RELU_IN_PLACE, layer="a"))
    s.expect({"a": (s.oracle.activation(s.oracle.inputs), s.oracle.layer_grad)}, ug.layer_grad, layers=["a"])


@scenario("composition", flavours=every, prepared=True)
def layer_that_runs_twice(t: Trial) -> None:
    s = t.build(USED_TWICE)
    s.refuses(ValueError, "fc", ug.layer_grad, layers=["fc"])


@scenario("composition", flavours=callable_models, quick="all")
def model_in_a_pipeline_is_a_layer(t: Trial) -> None:
    s = t.build(replace(MLP, name="stage", loss=None))
    pipeline = ug.Functional(lambda p, x: t.ops.sin(p["stage"](x)), {"stage": s.model})
    output = t.kit.numpy(s.model(s.x)).astype(float)
    t.expect({"stage": (output, np.cos(output))}, ug.layer_grad, pipeline, s.x, layers=["stage"])
