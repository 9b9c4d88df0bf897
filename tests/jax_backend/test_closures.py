"""A parameter counts wherever it is read, and only where it is read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import unigrad as ug

X = np.array([[2.0], [5.0]], np.float32)

SQUARES = {
    "plain": lambda w: w**2,
    "jit": lambda w: jax.jit(lambda: w**2)(),
    "jit in jit": lambda w: jax.jit(lambda: jax.jit(lambda: w**2)() + 0.0)(),
    "scan": lambda w: lax.scan(lambda total, _: (total + w**2 / 2, None), 0.0, length=2)[0],
    "cond": lambda w: lax.cond(True, lambda: w**2, lambda: 0.0),
    "checkpoint": lambda w: jax.checkpoint(lambda: w**2)(),
    "vmap": lambda w: jax.vmap(jnp.square)(w[None])[0],
    "argument of a custom rule": lambda w: jax.nn.relu(w) ** 2,
}


def line(params):
    return ug.Functional(lambda p, x: p["w"] * x, params)


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_a_closed_over_parameter_counts(square):
    w = jnp.array(3.0)
    model, options = line({"w": w}), {"loss": lambda y: y.sum() + square(w)}
    assert ug.param_grad(model, X, **options)["w"] == 13
    assert ug.prepare(ug.param_grad, model, **options)(X)["w"] == 13
    assert ug.per_sample_grad(model, X, method="factored", **options)["w"].tolist() == [8, 11]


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
    with pytest.raises(ug.UnsupportedError, match="several places"):
        ug.param_grad(model, X, loss=lambda y: y.sum() + w)


def test_a_closure_that_jax_cannot_differentiate_is_refused():
    w = jnp.array(3.0)
    scale = jax.custom_vjp(lambda y: y * w)
    scale.defvjp(lambda y: (y * w, None), lambda _, g: (g * 3,))
    with pytest.raises(ug.UnsupportedError, match="as an argument"):
        ug.param_grad(line({"w": w}), X, loss=scale)
    decay = jax.jit(lambda: w**2)
    with pytest.raises(ug.UnsupportedError, match="inside scan"):
        ug.param_grad(line({"w": w}), X, loss=lambda y: lax.scan(lambda c, _: (c + decay(), c), y, length=2)[0])


@pytest.mark.parametrize(("follows", "expected"), [(True, [13, 15, 17]), (False, [13, 7, 7])])
def test_a_prepared_call_tells_weight_decay_from_a_kept_value(follows, expected):
    history = [jnp.array(3.0)]
    step = ug.prepare(
        ug.param_grad, line({"w": history[0]}), loss=lambda y: y.sum() + history[-1 if follows else 0] ** 2
    )
    found = []
    for _ in expected:
        found.append(step(X, model=line({"w": history[-1]}))["w"])
        history.append(history[-1] + 1)
    assert found == expected


def test_a_closure_counts_in_both_of_two_nested_calls():
    w = jnp.array(3.0)

    def slope(params, x):
        return ug.param_grad(line(params), x, loss=lambda y: y.sum() + w**3)["w"]

    assert ug.param_grad(ug.Functional(slope, {"w": w}), jnp.asarray(X))["w"] == 18


def test_a_nested_call_on_the_closed_over_model_counts():
    model = line({"w": jnp.array(3.0)})
    x = jnp.asarray(X)
    assert ug.param_grad(model, x, loss=lambda y: y.sum() + (ug.input_grad(model, x) ** 2).sum())["w"] == 19
