"""The nine promises. Every other check also holds its call to the first three."""

from __future__ import annotations

import gc
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug
from unigrad import registry

from ..case import direction
from ..check import every, mutable, scenario, untraced
from ..kit import Function
from ..nets import Net, Weight
from ..trial import Mismatch, Subject, Trial, in_fresh_process, require
from .layers import MLP, NORMALISED, SCALED
from .pitfalls import WIDE_DROPOUT
from .slopes import WAYS, X, call_by

A = np.array([1.0, 2, 3])
FOUR = ("input_grad", "param_grad", "per_sample_grad", "jacobian")


class Planted(Exception):
    """The user's own exception."""


def fails_cleanly(t: Trial, op: str, error: BaseException) -> None:
    """The model raises `error` in mid-pass. It must come out as it is, and leave the model usable."""
    armed: list[bool] = []

    def forward(m: Any, x: Any) -> Any:
        y = m.norm(m.fc(x))
        if armed:
            raise error
        return m.tanh(y)

    s = t.build(replace(NORMALISED, net=Net(forward, **NORMALISED.net.layers)))
    expected = s.oracle.input_grad
    training = {} if op == "per_sample_grad" else {"training": True}
    armed.append(True)
    with t.unchanged(s.model, s.x):
        try:
            t.bind(getattr(ug, op), s.model, **training)(s.x)
        except type(error) as caught:
            # Keras raises a copy, with the layer's name added to the message.
            require(str(error) in str(caught), f"{error!r} came out as {caught!r}")
        else:
            raise Mismatch(f"the model's {error!r} was swallowed")
    armed.clear()
    s.expect(expected, ug.input_grad)


@scenario("promise", each=FOUR, flavours=every, prepared=True)
def unchanged_after_an_exception(t: Trial, op: str) -> None:
    fails_cleanly(t, op, Planted("planted in the model"))


@scenario("promise", prepared=True)
def callers_graph_is_intact(t: Trial) -> None:
    def outer(x: Any) -> Any:
        square = x * x
        t.bind(ug.input_grad, t.ops.sin)(square)
        t.bind(ug.input_grad, lambda y: y * square)(t.array(A))
        return 3 * square

    t.match(t.kit.native_grad(outer, t.array(A)), 6 * A)


@scenario("promise", flavours=every, prepared=True)
def results_are_the_callers_own(t: Trial) -> None:
    """Writing to a result changes no later one."""
    s = t.build(MLP)
    step = t.bind(ug.per_sample_grad, s.model, loss=MLP.loss)
    data = s.oracle.inputs[0], s.oracle.targets
    with t.unchanged(s.model, data):
        for _ in range(2):
            grads = step(*data)
            t.match(grads, s.named(s.oracle.per_sample_grad), numpy=True)
            for array in grads.values():
                array[...] = np.nan
    x, cotangent = A.astype("float32"), A.astype("float32")
    value, grad = t.bind(ug.input_grad, lambda x: x, cotangent=cotangent, with_value=True, backend=t.kit.name)(x)
    require(not np.shares_memory(grad, cotangent), "the gradient shares memory with the cotangent")
    require(not np.shares_memory(value.output, x), "the output shares memory with the input")


@scenario("promise", each=FOUR, flavours=every, prepared=True)
def numpy_in_numpy_out(t: Trial, op: str) -> None:
    """float64 arrays, one of them read-only with negative strides, go into a float32 model."""
    s = t.build(MLP)
    x = s.oracle.inputs[0][::-1].copy()[::-1]
    x.flags.writeable = False
    answer = getattr(s.oracle, op)
    data, options = ((x,), {}) if op == "jacobian" else ((x, s.oracle.targets), {"loss": MLP.loss})
    with t.unchanged(s.model, data):
        result = t.bind(getattr(ug, op), s.model, **options)(*data)
    t.match(result, s.named(answer) if op in ("param_grad", "per_sample_grad") else answer, numpy=True)


@scenario("promise", each=WAYS)
def python_state_is_never_stale(t: Trial, way: str) -> None:
    factor = [1.0]

    def function(x: Any) -> Any:
        return factor[0] * x * x

    for factor[0] in (1.0, 5.0):
        expected, call = call_by(t, way, function, 2 * factor[0] * X)
        t.match(call(), expected)


@scenario("promise", each=FOUR[:3], flavours=untraced)
def model_state_is_never_stale(t: Trial, op: str) -> None:
    factor = [1.0]
    s = t.build(replace(SCALED, net=Net(lambda m, x: factor[0] * m.mul(x, m.w), w=Weight((2,)))))
    x, w = s.oracle.inputs[0], s.oracle.weights
    for factor[0] in (1.0, 5.0):
        c = factor[0]
        answers = {"input_grad": c * w + 0 * x, "param_grad": {"w": c * x.sum(0)}, "per_sample_grad": {"w": c * x}}
        s.expect(answers[op], getattr(ug, op))


@scenario("promise", flavours=every, prepared=True, quick="all")
def weights_are_never_stale(t: Trial) -> None:
    s = t.build(SCALED)
    step = t.bind(ug.input_grad, s.model)
    t.match(step(s.x), np.tile(s.oracle.weights, (3, 1)))
    model = ug.assign(s.model, t.array([4, 5]))
    replacement = {} if model is s.model else {"model": model}
    result = step(s.x, **replacement) if t.prepared else ug.input_grad(model, s.x)
    t.match(result, np.tile([4, 5], (3, 1)))
    t.match(step(t.array(direction(5, 2))), np.tile([4, 5] if model is s.model else s.oracle.weights, (5, 1)))


def repeats_without_growth(t: Trial, calls: int) -> None:
    """Objects and lambdas are counted, not seconds or bytes, which vary from run to run."""
    x, total, functions = t.array(A), t.array(0 * A), weakref.WeakSet[Any]()

    def live_objects_after(count: int) -> int:
        nonlocal total
        for _ in range(count):
            functions.add(function := lambda x: x * x)
            total = total + ug.input_grad(function, x)
        gc.collect()
        return len(gc.get_objects())

    warm, later = live_objects_after(calls), live_objects_after(calls)
    require(later - warm < calls / 2, f"{calls} more calls left {later - warm} more objects alive")
    require(len(functions) < calls, f"{len(functions)} of {2 * calls} lambdas are still alive")
    t.match(total, 4 * calls * A)


@scenario("promise")
def loops_do_not_grow(t: Trial) -> None:
    repeats_without_growth(t, 150)


@scenario("promise", quick=())
def long_loops_do_not_grow(t: Trial) -> None:
    repeats_without_growth(t, 1000)


_CUTS = {
    "stop_gradient": lambda t, x: t.ops.stop_gradient(x) * 2,
    "no_grad": lambda t, x: t.ops.without_grad(t.ops.sin, x),
    "numpy": lambda t, x: t.array(np.square(t.kit.numpy(x))),
    "argmax": lambda t, x: t.ops.argmax(x),
    "constant": lambda t, x: t.array([[1, 2]]),
}


@scenario("promise", each=[f"{cut}.{way}" for cut in _CUTS for way in WAYS], prepared=True)
def broken_path(t: Trial, variant: str) -> None:
    cut, _, way = variant.partition(".")
    _, call = call_by(t, way, lambda x: _CUTS[cut](t, x), X)
    with t.raises(ug.DisconnectedError):
        call()


@scenario("promise", each=FOUR, flavours=every, prepared=True)
def broken_path_in_a_model(t: Trial, op: str) -> None:
    s = t.build(replace(MLP, net=Net(lambda m, x: m.stop_gradient(MLP.net.forward(m, x)), **MLP.net.layers)))
    t.refuses(ug.DisconnectedError, "", getattr(ug, op), s.model, s.x)


@scenario("promise", prepared=True)
def unreached_input(t: Trial) -> None:
    pair = t.arrays((A, A))
    t.expect((2 * A, 0 * A), ug.input_grad, lambda a, b: a * a, pair)
    t.refuses(ug.DisconnectedError, "", ug.input_grad, lambda a, b: a * a, pair, wrt=1)
    t.refuses(ug.DisconnectedError, "", ug.input_grad, lambda a, b: a * a, pair, wrt=[0, 1])
    t.refuses(ug.DisconnectedError, "", ug.input_grad, lambda a: a * 2, t.array(np.arange(3)))


@scenario("promise", prepared=True)
def second_derivative_of_a_line(t: Trial) -> None:
    t.expect(0 * A, ug.hvp, lambda x: 3 * x, t.array(A), vector=t.array(A))


def with_weight_decay(s: Subject) -> Function:
    """A loss that reads the model's weight `w` through a closure."""
    kit, total = s.trial.kit, s.trial.ops.sum

    def loss(output: Any) -> Any:
        weight = kit.weight(s.model, "w")
        return total(total(output)) + total(weight * weight)

    return loss


@scenario("promise", each=("param_grad", "per_sample_grad", "per_sample_norm"), flavours=every, prepared=True)
def weight_decay_through_a_closure(t: Trial, op: str) -> None:
    s = t.build(SCALED)
    rows, w = s.oracle.inputs[0], s.oracle.weights
    answers = {
        "param_grad": {"w": rows.sum(0) + 2 * w},
        "per_sample_grad": {"w": rows + 2 * w},
        "per_sample_norm": np.linalg.norm(rows + 2 * w, axis=1),
    }
    if t.kit.flavour in t.kit.immutable:  # Its arrays have no identity, so the closure could mean a constant.
        s.refuses(ValueError, "stop_gradient Functional", getattr(ug, op), loss=with_weight_decay(s))
    else:
        s.expect(answers[op], getattr(ug, op), loss=with_weight_decay(s))


@scenario("promise", each=("param_grad", "per_sample_grad", "hvp"), flavours=every, prepared=True)
def closure_without_a_gradient(t: Trial, op: str) -> None:
    """The gradient is stopped after the weight's use, as at the output of a target network."""
    s, m = t.build(SCALED), t.ops
    x, w = s.oracle.inputs[0], s.oracle.weights

    def loss(output: Any) -> Any:
        return m.sum(m.sum(m.mul(output * output, m.stop_gradient(m.sin(t.kit.weight(s.model, "w"))))))

    rows = 2 * x * x * np.sin(w)
    if op == "hvp":
        s.expect({"w": rows.sum(0)}, ug.hvp, loss=loss, params="*", vector=t.array([1, 1]))
    else:
        s.expect({"w": (rows.sum(0) if op == "param_grad" else rows) * w}, getattr(ug, op), loss=loss)


@scenario("promise", prepared=True)
def weight_read_from_a_list(t: Trial) -> None:
    weights = [t.array([3])]
    model = ug.Functional(lambda p, x: p[0] * x + weights[0] * weights[0], weights)
    if t.kit.immutable:
        t.refuses(ValueError, "stop_gradient Functional", ug.param_grad, model, t.array([2]))
    else:
        t.expect({"0": np.array([8])}, ug.param_grad, model, t.array([2]))


@scenario("promise", flavours=lambda kit: kit.flavours[:1] if "complex64" in kit.dtypes else (), prepared=True)
def complex_convention(t: Trial) -> None:
    z = np.array([[1 + 2j], [3 - 1j]])
    t.match(t.bind(ug.input_grad, lambda z: t.ops.abs(z) ** 2)(t.array(z, "complex64")), 2 * z, "complex64")
    model = ug.Functional(lambda p, z: t.ops.abs(z * p["w"]) ** 2, {"w": t.array([1 + 2j], "complex64")})
    rows = np.abs(z) ** 2 * (2 + 4j)
    t.match(t.bind(ug.per_sample_grad, model)(t.array(z, "complex64")), {"w": rows}, "complex64")
    t.match(t.bind(ug.per_sample_norm, model)(t.array(z, "complex64")), np.abs(rows[:, 0]))


@scenario("promise", flavours=mutable, prepared=True)
def random_streams_advance(t: Trial) -> None:
    s = t.build(WIDE_DROPOUT)
    step = t.bind(ug.input_grad, s.model, training=True)
    first, second = (t.kit.numpy(step(s.x)) for _ in range(2))
    require((first != second).any(), "two calls drew the same dropout mask")


_IMPORTS = """
import sys
frameworks, name = set(sys.argv[2:]), sys.argv[1]
import unigrad as ug, numpy
assert not frameworks & set(sys.modules), f"import unigrad imports {frameworks & set(sys.modules)}"
own = ug.registry.plugins()[name].framework

class Hide:  # A framework may itself try to import another, so the others are made to look uninstalled.
    def find_spec(self, module, path, target=None):
        if module in frameworks - {own}:
            raise ModuleNotFoundError(f"No module named {module!r}", name=module)

sys.meta_path.insert(0, Hide())
assert ug.input_grad(lambda x: x * x, numpy.ones(1), backend=name) == 2
"""


@scenario("promise")
def imports_no_other_framework(t: Trial) -> None:
    frameworks = [plugin.framework for plugin in registry.plugins().values()]
    in_fresh_process(_IMPORTS, t.kit.name, *frameworks)
