"""Each argument of the calls."""

from __future__ import annotations

from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np

import unigrad as ug

from .. import reference
from ..case import direction
from ..check import callable_models, every, mutable, scenario
from ..reference import derivative
from ..trial import Trial, require
from .layers import MLP, NORMALISED, SCALED

A, B = np.array([1.0, 2, 3]), np.array([4.0, 5, 7])
LABELS = np.array([[1, 3], [0, 0], [2, 1]])
_TARGETS = {
    "mse": ("mse", direction(3, 2, 4) / 2),
    "labels": ("cross_entropy", LABELS),
    "ignored_labels": ("cross_entropy", np.where(LABELS == 1, -100, LABELS)),
    "probabilities": ("cross_entropy", reference.OPS.softmax(direction(3, 2, 4)[::-1])),
    "binary": ("binary_cross_entropy", 1.0 * (direction(3, 2, 4)[::-1] > 0)),
}


@scenario("argument", each=_TARGETS, prepared=True)
def named_loss(t: Trial, kind: str) -> None:
    (name, targets), logits = _TARGETS[kind], direction(3, 2, 4)
    value, grad = t.bind(ug.input_grad, lambda x: x * 1, loss=name, with_value=True)(*t.arrays((logits, targets)))
    t.match(value.loss, reference.loss(name, logits, targets))
    t.match(grad, derivative(lambda x: reference.loss(name, x, targets), logits))


@scenario("argument", prepared=True)
def extreme_logits(t: Trial) -> None:
    x = t.array([[200, -200], [0, 0]])
    slopes = np.array([[0.5, -0.5], [-0.25, 0.25]])
    t.expect(slopes, ug.input_grad, lambda x: x * 1, x, t.array(np.array([1, 0])), loss="cross_entropy")
    slopes = np.array([[0.25, -0.25], [0.125, -0.125]])
    t.expect(slopes, ug.input_grad, lambda x: x * 1, x, t.array([[0, 1], [0, 1]]), loss="binary_cross_entropy")


@scenario("argument", prepared=True)
def callable_loss(t: Trial) -> None:
    a, b = t.arrays((A, B))
    t.expect(2 * A * B, ug.input_grad, lambda x: x * x, a, b, loss=lambda output, targets: output * targets)
    t.expect(4 * A**3, ug.input_grad, lambda x: x * x, a, loss=lambda output: t.ops.sum(output * output))
    t.expect(2 * A, ug.input_grad, lambda x: {"square": x * x, "same": x}, a, loss=lambda output: output["square"])


@scenario("argument", prepared=True)
def cotangent(t: Trial) -> None:
    s, weights = t.build(MLP), direction(3, 2)
    options = {"cotangent": t.array(weights)}
    t.expect(np.tensordot(weights, s.oracle.jacobian, 2), ug.input_grad, s.model, s.x, **options)
    t.expect(s.named(np.tensordot(weights, s.oracle.param_jacobian, 2)), ug.param_grad, s.model, s.x, **options)
    t.expect(2 * A * B + 3 * A, ug.input_grad, lambda x: (x * x, 3 * x), t.array(A), cotangent=t.arrays((B, A)))


@scenario("argument", prepared=True)
def forms_of_input(t: Trial) -> None:
    a, b = t.arrays((A, B))
    t.expect((B, A), ug.input_grad, lambda a, b: a * b, (a, b))
    t.expect({"b": 2 * A, "a": 2 * B}, ug.input_grad, lambda a, b: 2 * a * b, {"b": b, "a": a})
    t.expect({"a": B, "b": A}, ug.input_grad, lambda a, b: a * b, MappingProxyType({"a": a, "b": b}))
    t.expect([B, A], ug.input_grad, lambda pair: pair[0] * pair[1], [a, b])
    t.expect(({"p": B, "q": [A]},), ug.input_grad, lambda d: d["p"] * d["q"][0], ({"p": a, "q": [b]},))
    t.expect((2 * A, None, None, None), ug.input_grad, lambda x, n, text, none: x**n, (a, 2, "text", None))


@scenario("argument", prepared=True)
def same_array_twice(t: Trial) -> None:
    a = t.array(A)
    t.expect((2 * A * A, A * A), ug.input_grad, lambda p, q: p * p * q, (a, a))
    t.expect(A, ug.input_grad, lambda p: p * a, a)
    t.expect(2 * A, ug.input_grad, lambda p: p * p, a)
    t.expect(A, ug.input_grad, lambda p: p * 1, a, a, loss=lambda output, targets: output * targets)


@scenario("argument", prepared=True)
def wrt(t: Trial) -> None:
    a, b = t.arrays((A, B))
    t.expect(A, ug.input_grad, lambda a, b: a * b, (a, b), wrt=1)
    t.expect((A, B), ug.input_grad, lambda a, b: a * b, (a, b), wrt=[1, 0])
    t.expect(B, ug.input_grad, lambda a, b: a * b, {"a": a, "b": b}, wrt="a")
    t.expect(np.diag(A), ug.jacobian, lambda a, b: a * b, (a, b), wrt=1)


@scenario("argument", each=("name", "module", "glob", "predicate", "list"), flavours=every, prepared=True)
def params(t: Trial, kind: str) -> None:
    s = t.build(MLP)
    kernel = s.name("fc1", "kernel")
    selector, chosen = {
        "name": ("fc2.bias", ["fc2.bias"]),
        "module": ("fc1", [kernel, "fc1.bias"]),
        "glob": ("*.bias", ["fc1.bias", "fc2.bias"]),
        "predicate": (lambda name: name == kernel, [kernel]),
        "list": (["fc2.bias", "fc1", "fc1.bias"], [kernel, "fc1.bias", "fc2.bias"]),
    }[kind]
    s.expect(s.named(s.oracle.param_grad, chosen.__contains__), ug.param_grad, params=selector)
    if kind in ("name", "module"):
        rows = s.named(s.oracle.per_sample_grad, chosen.__contains__)
        s.expect(rows, ug.per_sample_grad, params=selector)
        s.expect(np.sqrt(sum((g**2).reshape(3, -1).sum(1) for g in rows.values())), ug.per_sample_norm, params=selector)
        t.expect(s.named(s.oracle.param_jacobian, chosen.__contains__), ug.jacobian, s.model, s.x, params=selector)


@scenario("argument", flavours=mutable, prepared=True)
def native_selector(t: Trial) -> None:
    s = t.build(MLP)
    s.expect(s.named(s.oracle.param_grad, "fc2"), ug.param_grad, params=s.model.fc2)
    s.expect(s.named(s.oracle.param_grad, "fc1.bias"), ug.param_grad, params=[s.model.fc1.bias])


@scenario("argument", flavours=lambda kit: mutable(kit) if kit.freeze else (), prepared=True)
def frozen(t: Trial) -> None:
    s = t.build(MLP)
    answers: dict[Any, Any] = {ug.param_grad: s.oracle.param_grad, ug.per_sample_grad: s.oracle.per_sample_grad}
    require(s.layout and t.kit.freeze, "the layout must be read before the layer is frozen")
    t.kit.freeze(s.model, "fc1")  # type: ignore[misc]
    for op, answer in answers.items():
        s.expect(s.named(answer, "fc2"), op)
        s.expect(s.named(answer, "fc1"), op, params="fc1")
    s.expect(s.oracle.input_grad, ug.input_grad)


@scenario("argument", flavours=every, prepared=True)
def with_value(t: Trial) -> None:
    s = t.build(MLP)
    o = s.oracle
    for op, answer in ((ug.input_grad, o.input_grad), (ug.param_grad, s.named(o.param_grad))):
        value, result = t.bind(op, s.model, loss=MLP.loss, with_value=True)(s.x, s.y)
        t.match((value.loss, value.output), (o.loss(o.weights, o.inputs), o.output))
        t.match(result, answer)
    value, result = t.bind(ug.per_sample_grad, s.model, loss=MLP.loss, with_value=True)(s.x, s.y)
    t.match((value.loss, value.output), (np.array([o.loss(o.weights, o.inputs, r) for r in o.samples]), o.output))
    t.match(result, s.named(o.per_sample_grad))
    value, result = t.bind(ug.jacobian, s.model, with_value=True)(s.x)
    t.match((value.output, result), (o.output, o.jacobian))


@scenario("argument", flavours=mutable, prepared=True)
def update_state(t: Trial) -> None:
    s = t.build(replace(NORMALISED, training=True))
    expected, before = s.named(s.oracle.param_grad), t.kit.state(s.model)
    step = t.bind(ug.param_grad, s.model, loss="mse", training=True, update_state=True)
    t.match(step(s.x, s.y), expected)
    once = t.kit.state(s.model)
    moved = [key for key in t.changes(before, s.model) if getattr(once[key], "shape", ()) == (3,)]
    require(len(moved) == 2, f"the running mean and variance should move, and {moved} did")
    # Whatever the momentum, one update moves the mean straight towards the batch's.
    weights = NORMALISED.net.weights(s.oracle.weights)
    mean, key = weights["norm"]["mean"], next(key for key in moved if before[key][0] < 0)
    gap = (s.oracle.inputs[0] @ weights["fc"]["kernel"] + weights["fc"]["bias"]).mean(0) - mean
    share = (once[key] - mean) / gap
    require(any(np.allclose(share, rate, rtol=0.02) for rate in (0.1, 0.01)), f"the mean moved by {share} of the gap")
    t.match(step(s.x, s.y), expected)
    require(set(moved) <= set(t.changes(once, s.model)), "a second call should move the statistics again")


@scenario("argument", prepared=True)
def functional_nest(t: Trial) -> None:
    model = ug.Functional(lambda p, x: p["w"] * x * x + p["more"][0] * x, t.arrays({"w": B, "more": [A]}))
    t.expect({"w": A * A, "more.0": A}, ug.param_grad, model, t.array(A))
    t.expect(2 * A * B + A, ug.input_grad, model, t.array(A))


@scenario("argument", flavours=callable_models, prepared=True)
def functional_of_models(t: Trial) -> None:
    s = t.build(MLP)
    model = ug.Functional(lambda p, x: p["net"](t.ops.mul(x, p["gain"])), {"net": s.model, "gain": t.array([1] * 4)})
    expected = {f"net.{name}": g for name, g in s.named(s.oracle.param_grad).items()}
    expected["gain"] = (s.oracle.input_grad * s.oracle.inputs[0]).sum(0)
    with t.unchanged(s.model):
        t.expect(expected, ug.param_grad, model, s.x, s.y, loss=MLP.loss)


@scenario("argument", each=("auto", "loop"), prepared=True)
def batch_axis(t: Trial, method: str) -> None:
    x, shared = direction(3, 3), B[None]

    def forward(w: Any, x: Any, shared: Any) -> Any:
        return t.ops.mul(t.ops.mul(t.ops.transpose(x, (1, 0)), shared), w["w"])

    inputs = ug.batch_axis(t.array(x), 1), ug.batch_axis(t.array(shared), None)
    t.expect({"w": x.T * B}, ug.per_sample_grad, ug.Functional(forward, {"w": t.array(A)}), inputs, method=method)


@scenario("argument")
def backend(t: Trial) -> None:
    t.match(ug.input_grad(t.ops.sin, A.astype("float32"), backend=t.kit.name), np.cos(A), numpy=True)


@scenario("argument", each=("auto", "factored", "vmap", "loop"), prepared=True, quick=("auto",))
def list_of_targets(t: Trial, method: str) -> None:
    """Each sample's loss gets `targets[i : i + 1]`."""
    model, x = t.build(SCALED).model, np.array([[1.0, 2], [3, 4], [5, 6]])
    call = t.bind(ug.per_sample_grad, model, loss=lambda y, words: y * len(words[0]), method=method)
    for words in (["a", "bb", "ccc"], ("dddd", "e", "ff")):
        t.match(call(t.array(x), words), {"w": x * np.array([[len(word)] for word in words])})
    with t.raises(ValueError, "3, 2"):
        call(t.array(x), ["a", "bb"])
    t.match(call(t.array(x), ug.batch_axis(["bb"], None)), {"w": 2 * x})


@scenario("argument")
def list_among_inputs(t: Trial) -> None:
    """With an entry for each sample, it may be meant either way."""
    model = ug.Functional(lambda w, x, scales: t.ops.mul(w, x) * sum(scales), t.array([[1, 1]]))
    x = np.array([[1.0, 2], [3, 4]])
    t.refuses(ValueError, "list batch_axis", ug.per_sample_grad, model, (t.array(x), [1, 2]))
    t.match(ug.per_sample_grad(model, (t.array(x), ug.batch_axis([1, 2], None))), {"params": 3 * x[:, None]})
    t.match(ug.per_sample_grad(model, (t.array(x), [1, 1, 1])), {"params": 3 * x[:, None]})
