"""Names, modes, state and randomness in NNX, Equinox and Linen."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import freeze

import unigrad as ug

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 4
KEY = jax.random.key(0)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.fc = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.fc(x)))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train=False):
        x = linen.BatchNorm(momentum=0.5, name="norm")(linen.Dense(3, name="fc")(x), use_running_average=not train)
        return linen.Dropout(0.5, deterministic=not train)(x)


def squares(output):
    return (output**2).sum()


def assert_trees_close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_an_nnx_training_step_equals_the_native_one():
    model, twin = Net(), Net()
    grads = ug.param_grad(model, jnp.asarray(X), loss=squares, update_state=True)
    assert list(grads) == ["fc.kernel", "fc.bias", "norm.scale", "norm.bias"]
    assert_trees_close(grads.tree(), nnx.grad(lambda m: squares(m(X)))(twin))
    np.testing.assert_allclose(model.norm.mean[...], twin.norm.mean[...], rtol=1e-5)
    assert model.drop.rngs.count[...] == twin.drop.rngs.count[...] == 1
    nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param).update(model, grads.tree())
    np.testing.assert_allclose(model.norm.bias[...], -grads["norm.bias"])


def test_a_call_inside_nnx_jit_updates_state():
    model, twin = Net(), Net()
    grads = nnx.jit(lambda m, x: ug.param_grad(m, x, loss=squares, update_state=True))(model, X)
    assert_trees_close(grads.tree(), nnx.grad(lambda m: squares(m(X)))(twin))
    np.testing.assert_allclose(model.norm.mean[...], twin.norm.mean[...], rtol=1e-5)


@pytest.mark.parametrize("method", ["factored", "loop"])
def test_nnx_dropout_draws_for_each_sample_and_each_call(method):
    model = Net()
    model.norm.use_running_average = True
    key = jax.random.key_data(model.drop.rngs.key[...])
    first, second = (ug.per_sample_grad(model, np.ones((6, 3), "f"), method=method)["norm.bias"] for _ in "12")
    assert set(first.flat) == {0, 2}
    assert len(np.unique(first, axis=0)) > 1
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(jax.random.key_data(model.drop.rngs.key[...]), key)


def test_an_nnx_model_that_changes_state_in_a_closure_gets_the_way_out():
    model = Net()
    with pytest.raises(ug.UnsupportedError, match=r"ug\.Functional"):
        ug.input_grad(lambda x: model(x), X)


def test_split_nnx_state_keeps_its_roles():
    model = Net()
    model.eval()
    graph, state = nnx.split(model)
    grads = ug.param_grad(ug.Functional(lambda state, x: nnx.merge(graph, state)(x), state), X)
    assert_trees_close(dict(grads), dict(ug.param_grad(model, X)))


def test_nnx_layers_in_containers_and_cycles():
    class Chain(nnx.Module, pytree=False):
        def __init__(self):
            self.steps = [(nnx.Param(jnp.array(2.0)),), {"w": nnx.Param(np.float32(3.0))}]
            self.me = self

        def __call__(self, x):
            return self.me.steps[0][0] * self.steps[1]["w"] * x

    assert dict(ug.param_grad(Chain(), jnp.ones(()))) == {"steps.0.0": 3, "steps.1.w": 2}


def batched(model):
    return ug.Functional(lambda m, x: jax.vmap(m)(x), model)


def test_equinox_gradients_are_shaped_for_optax():
    model = eqx.nn.MLP(3, 2, 3, 1, key=KEY)
    grads = ug.param_grad(batched(model), jnp.asarray(X), loss=squares)
    assert list(grads) == ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]
    assert_trees_close(grads.tree(), eqx.filter_grad(lambda m: squares(jax.vmap(m)(X)))(model))


@pytest.mark.parametrize("wrap", [eqx.filter_jit, eqx.filter_vmap, eqx.filter_checkpoint])
def test_equinox_wrappers_keep_the_inner_names(wrap):
    model = eqx.nn.Sequential([eqx.nn.Lambda(jnp.atleast_1d), eqx.nn.Linear(1, 1, key=KEY)])
    grads = ug.param_grad(wrap(model), jnp.array([2.0]))
    assert {name: g.item() for name, g in grads.items()} == {"layers.1.weight": 2, "layers.1.bias": 1}


def test_an_equinox_layer_under_vmap_shows_the_whole_batch():
    model = eqx.nn.MLP(3, 2, 3, 1, activation=lambda x: x, key=KEY)
    activation, gradient = ug.layer_grad(batched(model), X, layers="layers.0")["layers.0"]
    np.testing.assert_allclose(activation, jax.vmap(model.layers[0])(X), rtol=1e-5)
    np.testing.assert_allclose(gradient, np.tile(model.layers[1].weight.sum(0), (4, 1)), rtol=1e-5)


def test_a_layer_inside_a_checkpoint_is_out_of_reach():
    model = ug.Functional(lambda m, x: jax.checkpoint(lambda x: m(x))(x), eqx.nn.MLP(3, 2, 3, 1, key=KEY))
    with pytest.raises(ug.UnsupportedError, match="checkpoint"):
        ug.layer_grad(model, X[0], layers="layers.0")


def test_equinox_modes_and_state():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def apply(norm, x, state):
        return jax.vmap(norm, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)

    options = {"loss": lambda output: squares(output[0])}
    model = ug.Functional(lambda p, *inputs: apply(p["norm"], *inputs), {"norm": norm})
    value, grads = ug.param_grad(model, (jnp.asarray(X), state), with_value=True, **options)
    np.testing.assert_allclose(grads["norm.weight"], 8, rtol=1e-4)
    assert value.output[1].get(norm.batch_counter) == 1
    shared = (X, ug.batch_axis(value.output[1], None))
    with pytest.raises(ug.UnigradError, match="'BatchNorm' is using batch statistics"):
        ug.per_sample_grad(model, shared, **options)
    rows = ug.per_sample_grad(model, shared, training=False, **options)
    outputs, _ = apply(eqx.nn.inference_mode(norm), X, value.output[1])
    np.testing.assert_allclose(rows["norm.bias"], 2 * outputs, rtol=1e-5)


@pytest.fixture(scope="module")
def variables():
    return LinenNet().init(KEY, X)


@pytest.mark.parametrize("container", [dict, freeze])
def test_linen_statistics_are_not_trainable(variables, container):
    grads = ug.param_grad(ug.Functional(LinenNet().apply, container(variables)), X)
    assert sorted(grads) == ["params.fc.bias", "params.fc.kernel", "params.norm.bias", "params.norm.scale"]


@pytest.mark.parametrize("training", [True, False])
def test_training_sets_linen_switches(variables, training):
    def apply(train):
        options = {"rngs": {"dropout": KEY}, "mutable": "batch_stats"}
        return lambda v, x: LinenNet().apply(v, x, train, **options)[0]

    found = ug.input_grad(ug.Functional(apply(not training), variables), X, loss=squares, training=training)
    expected = jax.grad(lambda x: squares(apply(training)(variables, x)))(X)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_training_needs_a_layer_to_act_on():
    with pytest.raises(ug.UnigradError, match="training"):
        ug.input_grad(ug.Functional(lambda p, x: p * x, jnp.ones(())), X, training=True)


def test_linen_layers_by_name(variables):
    model = ug.Functional(LinenNet().apply, variables)
    activation, gradient = ug.layer_grad(model, X, layers="fc")["fc"]
    np.testing.assert_allclose(activation, X @ variables["params"]["fc"]["kernel"], rtol=1e-5)
    np.testing.assert_allclose(gradient, 1, rtol=1e-4)
    with pytest.raises(ug.UnigradError, match="'norm' is using batch statistics"):
        ug.per_sample_grad(model, X, training=True)


def test_plain_jax_imports_no_model_library():
    program = (
        "import sys, jax.numpy as jnp, unigrad as ug\n"
        "assert ug.param_grad(ug.Functional(lambda p, x: p[0] * x, [jnp.ones(())]), 2.0)['0'] == 2\n"
        "assert not {'flax', 'equinox'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_prepared_call_sees_a_replaced_nnx_weight_or_layer():
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    step = ug.prepare(ug.input_grad, model)
    for slope in (2.0, 3.0):
        model.layers[0].kernel = nnx.Param(jnp.full((1, 1), slope))
        assert step(jnp.ones(1)) == slope
    model.layers.append(nnx.Sequential(jnp.negative))
    assert step(jnp.ones(1)) == -3


def test_call_time_rngs_advance_as_part_of_the_model_and_are_refused_as_an_input():
    drop, rngs, twin, x = nnx.Dropout(0.5), nnx.Rngs(0), nnx.Rngs(0), jnp.ones(12)
    model = ug.Functional(lambda p, x: p[0](x, rngs=p[1]), (drop, rngs))
    step = ug.prepare(ug.input_grad, model)
    for found in (ug.input_grad(model, x), step(x), step(x)):
        np.testing.assert_array_equal(found, drop(x, rngs=twin))
    with pytest.raises(ug.UnsupportedError, match="among the inputs"):
        ug.input_grad(drop, {"inputs": x, "rngs": rngs}, wrt="inputs")


def test_training_neither_reads_nor_fills_the_cache_of_a_jitted_linen_apply():
    apply = jax.jit(lambda v, x: linen.Dropout(0.5).apply(v, x, deterministic=False, rngs={"dropout": KEY}))
    x = jnp.ones(12)
    for _ in range(2):
        assert set(ug.input_grad(ug.Functional(apply, {}), x, training=False).tolist()) == {1}
        assert set(apply({}, x).tolist()) == {0, 2}
