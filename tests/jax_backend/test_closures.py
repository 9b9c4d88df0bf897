"""A Variable counts wherever it is read, its twin is a constant, and a bare array must say which it is."""

import os
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import unigrad as ug

X = np.array([[2.0], [5.0]], np.float32)

# Each gets a function that reads a weight, and makes one that squares it.
SQUARES = {
    "plain": lambda w: lambda: w() ** 2,
    "jit": lambda w: jax.jit(lambda: w() ** 2),
    "jit in jit": lambda w: jax.jit(lambda: jax.jit(lambda: w() ** 2)() + 0.0),
    "scan": lambda w: _scanned(lambda total, _: (total + w() ** 2 / 2, None)),
    "cond": lambda w: lambda: lax.cond(True, lambda: w() ** 2, lambda: 0.0),
    "checkpoint": lambda w: jax.checkpoint(lambda: w() ** 2),
    "vmap": lambda w: lambda: jax.vmap(jnp.square)(w()[None])[0],
    "argument of a custom rule": lambda w: lambda: jax.nn.relu(w()) ** 2,
}
squares = pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)


def _scanned(body):
    return lambda: lax.scan(body, 0.0, length=2)[0]


class Line(nnx.Module):
    def __init__(self, w=3.0):
        self.w = nnx.Param(jnp.array(w))

    def __call__(self, x):
        return self.w[...] * x


def line(params):
    return ug.Functional(_line, params)


def _line(params, x):
    return params["w"] * x


def slopes(model, loss):
    """From a direct call, a prepared one, and the two samples of the factored path."""
    return [
        ug.param_grad(model, X, loss=loss)["w"],
        ug.prepare(ug.param_grad, model, loss=loss)(X)["w"],
        *ug.per_sample_grad(model, X, loss=loss, method="factored")["w"],
    ]


@squares
@pytest.mark.parametrize("traced_before", [False, True])
def test_a_closed_over_param_counts_and_its_twin_does_not(square, traced_before):
    model = Line()
    twin = nnx.clone(model)
    decay, target = square(model.w.get_value), square(twin.w.get_value)
    if traced_before:
        assert decay() == target() == 9
    assert slopes(model, lambda y: y.sum() + decay() + 100 * target()) == [13, 13, 8, 11]
    assert decay() == 9  # No tracer is left in a cache.


@squares
def test_a_closed_over_bare_array_is_refused_if_a_gradient_gets_there(square):
    w = jnp.array(3.0)
    model, term = line({"w": w}), square(lambda: w)
    assert slopes(model, lambda y: y.sum() * lax.stop_gradient(term())) == [63, 63, 18, 45]
    for op in (ug.param_grad, ug.per_sample_grad):
        with pytest.raises(ValueError, match=r"stop_gradient.*ug\.Functional"):
            op(model, X, loss=lambda y: y.sum() + term())


CALLS = {
    "jvp": lambda model: ug.jvp(model, X, {"w": 1.0}, params="*"),
    "hvp": lambda model: ug.hvp(model, X, vector={"w": 1.0}, params="*")["w"],
    "forward": lambda model: ug.jacobian(model, X, params="*", mode="forward")["w"],
    "batched": lambda model: ug.jacobian(model, X, params="*", batched=True)["w"],
    "clipped": lambda model: ug.clipped_grad(model, X, max_norm=99.0, method="vmap")["w"],
    "prepared": lambda model: ug.prepare(ug.per_sample_norm, model)(X),
    "jit": lambda model: jax.jit(lambda x: ug.param_grad(model, x)["w"])(X),
    "check_grad": lambda model: ug.check_grad(model, X).ok,
    "explain": lambda model: ug.explain(model, X).ok,
}
# For w^2 * x + 2 * w, at w = 3.
ANSWERS = [[14, 32], 14, [14, 32], [14, 32], 46, [14, 32], 46, True, True]


@pytest.mark.parametrize(("call", "expected"), list(zip(CALLS.values(), ANSWERS, strict=True)), ids=CALLS)
def test_every_call_tells_a_param_from_its_twin_and_refuses_a_bare_array(call, expected):
    model = Line()
    twin, w = nnx.clone(model), model.w[...]
    mixed = ug.Functional(lambda net, x: model(net(x)) + 2 * net.w + twin(x) + w * x, model)
    np.testing.assert_allclose(np.ravel(call(mixed)), expected)
    stopped = ug.Functional(lambda p, x: p["w"] ** 2 * x + 2 * p["w"] + lax.stop_gradient(2 * w) * x, {"w": w})
    np.testing.assert_allclose(np.ravel(call(stopped)), expected)
    with pytest.raises(ug.UnigradError, match="stop_gradient"):
        call(ug.Functional(lambda p, x: p["w"] * w * x, {"w": w}))


def test_the_ways_to_read_a_param():
    model = Line()
    for read in (
        lambda: jnp.square(model.w),
        lambda: sum(leaf**2 for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))),
        lambda: jax.jit(lambda net: net(net(1.0)))(model),
    ):
        assert ug.param_grad(model, X, loss=lambda y, read=read: y.sum() + read())["w"] == 13


def test_a_twin_inside_the_model_is_a_parameter_of_its_own():
    model = Line()
    pair = ug.Functional(lambda p, x: p["a"](x) + 10 * p["b"](x), {"a": model, "b": nnx.clone(model)})
    assert dict(ug.param_grad(pair, X, loss=lambda y: y.sum() + model.w**2)) == {"a.w": 13, "b.w": 70}
    assert dict(ug.param_grad(pair, X, loss=lambda y: y.sum() + model.w**2, params="b")) == {"b.w": 70}


def test_a_twin_made_inside_the_users_jit():
    @nnx.jit
    def step(model, x):
        twin = nnx.clone(model)
        return ug.param_grad(model, x, loss=lambda y: y.sum() + model.w**2 + 100 * twin(1.0))["w"]

    assert step(Line(), X) == 13


def test_a_module_that_holds_the_arrays_of_an_immutable_model_is_ambiguous_too():
    model = Line()
    with pytest.raises(ValueError, match="stop_gradient"):
        ug.param_grad(line({"w": model.w[...]}), X, loss=lambda y: y.sum() + model(1.0))


def test_check_grad_sees_a_jitted_closure():
    model = Line()
    decay = jax.jit(lambda: model.w[...] ** 2)
    decay()
    assert ug.check_grad(model, X, loss=lambda y: y.sum() + decay()).ok


def test_a_prepared_call_follows_a_param_and_keeps_its_twin():
    model = Line()
    twin = nnx.clone(model)
    step = ug.prepare(ug.input_grad, model, loss=lambda y: y.sum() * (model.w + twin.w))
    for w in (3.0, 4.0, 5.0):
        model.w[...] = jnp.array(w)
        assert step(X)[0] == w * (w + 3)


def test_another_thread_reads_the_plain_array():
    model, seen = Line(), []
    array, slot = model.w[...], vars(nnx.Variable)["_raw_value"]

    def loss(y):
        other = threading.Thread(target=lambda: seen.extend([model.w[...], ug.param_grad(model, X)["w"]]))
        other.start()
        other.join()
        return y.sum() + model.w**2

    assert ug.param_grad(model, X, loss=loss)["w"] == 13
    assert seen[0] is array and seen[1] == 7
    assert vars(nnx.Variable)["_raw_value"] is slot


def test_stop_gradient_on_a_parameter_is_no_new_use():
    model = ug.Functional(lambda p, x: lax.stop_gradient(p["w"]) * p["w"] * x, {"w": jnp.array(3.0)})
    assert ug.param_grad(model, X)["w"] == 21


def test_an_input_that_is_the_parameter_stays_an_input():
    w = jnp.array([3.0])
    assert ug.param_grad(line({"w": w}), w)["w"] == 3
    assert ug.input_grad(line({"w": w}), w) == 3


def test_one_array_at_two_places_is_two_parameters():
    w = jnp.array(3.0)
    model = ug.Functional(lambda p, x: (p["a"] + 10 * p["b"]) * x, {"a": w, "b": w})
    assert dict(ug.param_grad(model, X)) == {"a": 7, "b": 70}
    assert dict(ug.param_grad(model, X, params="a")) == {"a": 7}


def test_a_closure_that_jax_cannot_differentiate_is_refused():
    model = Line()
    scale = jax.custom_vjp(lambda y: y * model.w[...])
    scale.defvjp(lambda y: (y * model.w[...], None), lambda _, g: (g * 3,))
    with pytest.raises(ug.UnsupportedError, match="as an argument"):
        ug.param_grad(model, X, loss=scale)
    decay = jax.jit(lambda: model.w[...] ** 2)
    with pytest.raises(ug.UnsupportedError, match="inside scan"):
        ug.param_grad(model, X, loss=lambda y: lax.scan(lambda c, _: (c + decay(), c), y, length=2)[0])


@pytest.mark.parametrize(("follows", "expected"), [(True, [21, 28, 35]), (False, [21, 21, 21])])
def test_a_prepared_call_tells_a_constant_that_follows_the_model_from_a_kept_one(follows, expected):
    history = [jnp.array(3.0)]
    step = ug.prepare(
        ug.param_grad,
        line({"w": history[0]}),
        loss=lambda y: y.sum() * lax.stop_gradient(history[-1 if follows else 0]),
    )
    found = []
    for _ in expected:
        found.append(step(X, model=line({"w": history[-1]}))["w"])
        history.append(history[-1] + 1)
    assert found == expected


def test_a_closure_counts_in_both_of_two_nested_calls():
    model = Line()
    twin = nnx.clone(model)

    def slope(net, x):
        return ug.param_grad(net, x, loss=lambda y: y.sum() + model.w**3 + net.w**3 + twin.w**3)["w"]

    assert ug.param_grad(ug.Functional(slope, model), jnp.asarray(X))["w"] == 36


@pytest.mark.parametrize("inner", [ug.input_grad, lambda *given: ug.param_grad(*given, loss=jnp.square)["w"]])
def test_a_nested_call_on_the_closed_over_model_counts(inner):
    model, x = Line(), jnp.asarray(X)
    twin, bare = nnx.clone(model), line({"w": jnp.array(3.0)})
    slope = 2 if inner is ug.input_grad else 58
    assert ug.param_grad(model, x, loss=lambda y: y.sum() + (inner(model, x) + inner(twin, x)).sum())["w"] == 7 + slope
    with pytest.raises(ValueError, match="stop_gradient"):
        ug.param_grad(bare, x, loss=lambda y: y.sum() + inner(bare, x).sum())


KERAS = """
import sys
sys.modules["tensorflow"] = None
import keras, numpy as np, pytest, unigrad as ug

model, twin = (keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, name="fc")]) for _ in "ab")
(w,), x = model.weights, np.array([[2.0], [5.0]], np.float32)
w.assign([[3.0]])
twin.weights[0].assign(w.value)
assert twin.weights[0].value is w.value

def loss(y):
    return y.sum() + (w * w).sum() + 100 * twin(x).sum()

for op, expected in ((ug.param_grad, [13]), (ug.per_sample_grad, [8, 11])):
    assert op(model, x, loss=loss)["fc.kernel"].ravel().tolist() == expected
    assert ug.prepare(op, model, loss=loss)(x)["fc.kernel"].ravel().tolist() == expected
with pytest.raises(ValueError, match="stop_gradient"):
    ug.param_grad(ug.Functional(lambda p, x: model.stateless_call(p, [], x)[0], [w.value]), x, loss=loss)
"""


def test_a_keras_variable_counts_and_its_twin_does_not():
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    done = subprocess.run([sys.executable, "-c", KERAS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
