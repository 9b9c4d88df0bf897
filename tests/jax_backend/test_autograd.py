"""Cuts, control flow, and calls inside JAX's own transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import unigrad as ug

WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x[0] > 0, f, lambda x: 2 * f(x), x),
}


@pytest.fixture
def x():
    return jnp.array([1.25, 2.25])


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_cut_is_told_from_a_true_zero(wrap, x):
    for cut in (lax.stop_gradient, lambda x: x.argsort().astype(x.dtype)):
        with pytest.raises(ug.DisconnectedError):
            ug.input_grad(wrap(cut), x)
    for flat in (jnp.round, lambda x: jax.nn.relu(-x)):
        assert ug.input_grad(wrap(flat), x).tolist() == [0, 0]


@pytest.mark.parametrize("convert", [np.asarray, lambda x: float(x[0])])
def test_leaving_jax_is_a_cut(convert, x):
    with pytest.raises(ug.DisconnectedError):
        ug.input_grad(lambda x: jnp.asarray(convert(x)) ** 2, x)


def test_python_may_branch_on_values(x):
    assert ug.input_grad(lambda x: x**2 if x[0] > 0 else x, x).tolist() == [2.5, 4.5]


def doubled_past_eight(x):
    return lax.while_loop(lambda x: x[0] < 8, lambda x: 2 * x, x)


def test_while_loop_has_a_gradient(x):
    assert ug.input_grad(doubled_past_eight, x).tolist() == [8, 8]
    assert ug.prepare(ug.input_grad, doubled_past_eight)(x).tolist() == [8, 8]
    np.testing.assert_array_equal(jax.jit(lambda x: ug.jacobian(doubled_past_eight, x))(x), 8 * np.eye(2))
    with pytest.raises(ug.UnsupportedError, match="while_loop"):
        jax.jit(lambda x: ug.input_grad(doubled_past_eight, x))(x)


def test_jvp_follows_a_custom_vjp_under_jit(x):
    tripled = jax.custom_vjp(lambda x: x)
    tripled.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    for function in (tripled, jax.jit(tripled)):
        assert jax.jit(lambda x, f=function: ug.jvp(f, x, x))(x).tolist() == [3.75, 6.75]


def test_grads_is_a_pytree(x):
    def gradients(w):
        return ug.clipped_grad(ug.Functional(lambda p, x: p["w"] * x, {"w": w}), x, max_norm=2.0)

    grads = jax.jit(gradients)(jnp.array(1.0))
    assert isinstance(grads, ug.Grads)
    np.testing.assert_allclose(grads.sample_norms, x)
    np.testing.assert_allclose(jax.tree.map(jnp.negative, grads).tree()["w"], -3.25, rtol=1e-6)


def test_calls_compose_with_vmap_grad_and_scan(x):
    def slope(x):
        return ug.param_grad(ug.Functional(lambda p, x: (p["w"] * x) ** 2, {"w": jnp.array(3.0)}), x)["w"]

    np.testing.assert_allclose(jax.vmap(slope)(x), 6 * x**2)
    np.testing.assert_allclose(jax.grad(slope)(x), 12 * x)
    np.testing.assert_allclose(lax.map(slope, x), 6 * x**2)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_inputs_stay_sharded(axis_type):
    mesh = jax.make_mesh((2,), ("data",), axis_types=(axis_type,))
    rows, labels = np.arange(12, dtype=np.float32).reshape(4, 3) / 10, np.array([0, 1, 1, 0])
    model = ug.Functional(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), {"w": jnp.eye(3, 2), "b": jnp.ones(2)})
    sharded = jax.device_put((rows, labels), jax.NamedSharding(mesh, jax.P("data")))
    calls = {
        ug.input_grad: lambda g: g,
        ug.per_sample_norm: lambda g: g,
        ug.per_sample_grad: lambda g: g["w"],
    }
    for call, pick in calls.items():
        expected = pick(call(model, rows, labels, loss="cross_entropy"))
        for found in (
            call(model, *sharded, loss="cross_entropy"),
            ug.prepare(call, model, loss="cross_entropy")(*sharded),
        ):
            assert [len(shard.data) for shard in pick(found).addressable_shards] == [2, 2]
            np.testing.assert_allclose(pick(found), expected, rtol=1e-5, atol=1e-7)
    options = {"loss": "cross_entropy", "max_norm": 0.1}
    expected = ug.clipped_grad(model, rows, labels, **options)["w"]
    for chunk_size in (None, 2):
        found = ug.clipped_grad(model, *sharded, chunk_size=chunk_size, **options)["w"]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


def test_fresh_lambdas_compile_nothing_new(x, caplog):
    def call():
        model = ug.Functional(lambda p, x: jax.nn.relu(x @ p["w"]), {"w": jnp.eye(2)})
        return ug.param_grad(model, x[None]), ug.per_sample_grad(model, x[None])

    call()
    with jax.log_compiles():
        call()
    assert "Compiling" not in caplog.text
