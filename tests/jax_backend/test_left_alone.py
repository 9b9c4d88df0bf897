"""The whole model is seen, and a call leaves it and JAX as they were."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx, struct
from numpy.testing import assert_allclose

import unigrad as ug
from tests.interrupts import check_unchanged, evenly
from unigrad_jax import private

X = jnp.array([[1.0, 2], [3, -1], [0.5, 4]])


@struct.dataclass
class Box:
    w: object

    def __getitem__(self, name):
        return getattr(self, name)


class Boxed(nnx.Module):
    def __init__(self, kind):
        self.a, self.box = nnx.Param(jnp.full(2, 3.0)), nnx.data(kind(w=nnx.Param(jnp.full(2, 2.0))))

    def __call__(self, x):
        return x * self.a[...] * self.box["w"][...]


@pytest.mark.parametrize("kind", [Box, core.FrozenDict, lambda **own: nnx.State(own)])
def test_a_param_inside_any_pytree_is_seen(kind):
    model = Boxed(kind)
    got, native = ug.param_grad(model, X), nnx.grad(lambda model: model(X).sum())(model)
    assert jax.tree.structure(got.tree()) == jax.tree.structure(native)
    assert_allclose(got["box.w"], 3 * X.sum(0))
    assert_allclose(ug.per_sample_grad(model, X)["box.w"], 3 * X)


class ActNorm(nnx.Module):
    """`note` says where it keeps its flag."""

    def __init__(self, note, kind=nnx.Param):
        self.w, self.v, self.flag = kind(jnp.ones(2)), nnx.Param(jnp.ones(2)), nnx.Variable(jnp.array(False))
        self.note, self.done = note, False

    def __call__(self, x):
        scale = jax.lax.stop_gradient(1 / jnp.abs(x).mean(0))
        if self.note == "variable":
            self.w[...], self.flag[...] = jnp.where(self.flag[...], self.w[...], scale), jnp.array(True)
        elif self.note == "nowhere":
            self.w[...] = self.w[...] / 2
        elif not self.done:
            self.w[...], self.done = scale, True
        return x * self.w[...] * self.v[...]


CALLS = {
    "factored": ug.per_sample_grad,
    "loop": partial(ug.per_sample_grad, method="loop"),
    "prepared": lambda model, x: ug.prepare(ug.per_sample_grad, model)(x),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("options", [("attribute",), ("variable",), ("attribute", nnx.BatchStat)])
def test_a_layer_that_initialises_itself_is_lazy(options, call):
    layer, scale = ActNorm(*options), 1 / np.abs(X).mean(0)
    assert_allclose(CALLS[call](layer, X)["v"], X * scale, rtol=1e-6)
    assert_allclose(layer(2 * X), 2 * X * scale, rtol=1e-6)


@pytest.mark.parametrize("call", CALLS)
def test_a_write_in_every_pass_is_not_kept(call):
    layer = ActNorm("nowhere")
    assert_allclose(CALLS[call](layer, X)["v"], X / 2)
    assert_allclose(layer.w[...], [1, 1])


def with_rule(backward):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (backward(x, g),))
    return lambda x: jnp.tile(identity(x) + x, 4)


@pytest.mark.parametrize(
    ("backward", "slope"), [(lambda x, g: jnp.clip(g, -0.5, 0.5), 1.5), (lambda x, g: jax.lax.stop_gradient(g), 2)]
)
def test_a_rule_that_cannot_be_transposed_takes_reverse_mode(backward, slope):
    function, expected = with_rule(backward), np.tile(slope * np.eye(2), (4, 1))
    assert_allclose(ug.jacobian(function, X[0]), expected)
    assert_allclose(ug.prepare(ug.jacobian, function)(X[0]), expected)
    assert_allclose(ug.jvp(function, X[0], X[1]), expected @ X[1])
    with pytest.raises(ug.UnsupportedError, match="linear in its cotangent"):
        ug.jacobian(function, X[0], mode="forward")


def test_a_linear_rule_may_stop_and_test_its_residuals():
    function = with_rule(lambda x, g: jnp.where(x > 1, g, 0) * jax.lax.stop_gradient(x))
    assert_allclose(ug.jacobian(function, X[0], mode="forward"), np.tile(np.diag([1, 3]), (4, 1)))


INTERRUPTED = {
    "param_grad": partial(ug.param_grad, training=False),
    "layer_grad": partial(ug.layer_grad, layers="layers.0"),
    "clipped_grad": partial(ug.clipped_grad, max_norm=1.0),
    "jvp": lambda model, x: ug.jvp(model, np.asarray(x), np.asarray(x)),
}


def state(model):
    settings = jax.config.jax_enable_x64, jax.config.jax_disable_jit, jax.config.jax_default_matmul_precision
    own = [id(x) for x in jax.tree.leaves(nnx.state(model, nnx.Param))], model.layers[1].deterministic
    return private.current_trace(), settings, own, dict(vars(nnx.Variable)), type(model.layers[0])


@pytest.mark.parametrize(
    ("call", "tries"), [("param_grad", 25), *(pytest.param(call, 600, marks=pytest.mark.slow) for call in INTERRUPTED)]
)
def test_an_interrupt_leaves_everything_as_it_was(call, tries):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    check_unchanged(lambda: INTERRUPTED[call](model, X), lambda: state(model), evenly(tries))
