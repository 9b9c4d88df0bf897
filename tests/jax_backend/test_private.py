"""What the backend assumes of APIs that JAX, Flax and Equinox do not promise to keep."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from unigrad import cleanup
from unigrad_jax import jaxprs, private


def test_a_transform_is_noticed():
    assert not private.is_transformed()
    assert jax.jit(private.is_transformed)()


def test_an_interceptor_hands_everything_on():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    halves = jax.shard_map(lambda x: 5 * x, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))

    def function(x):
        with private.Interceptor().active():
            return (halves(identity(jax.nn.relu(x))) * jnp.asarray(2.0)).sum()

    assert jax.grad(function)(jnp.array([-1.0, 1.0])).tolist() == [0, 30]


def test_the_linear_part_shows_what_is_reached():
    outputs, pull = jax.vjp(lambda a, b, c: [jnp.ones(()), jnp.sqrt(a), b * 0], 0.0, 1.0, 2.0)
    linear, constant = private.linear_part(pull)
    assert list(constant) == [True, False, False]
    assert jaxprs.needed_inputs(linear, [True, True])[-3:] == [True, True, False]
    assert pull([outputs[0], private.no_cotangent(outputs[1]), outputs[2]]) == (0, 0, 0)


def test_a_tangent_shows_in_forward_mode():
    def function(x):
        assert private.has_tangent(x * 0)
        assert not private.has_tangent(jax.lax.stop_gradient(x))
        return x

    assert jax.jvp(function, (1.0,), (2.0,)) == (1, 2)


def test_a_function_runs_outside_vmap():
    base, x = private.current_trace(), np.arange(6.0).reshape(2, 3)
    inner = jax.vmap(lambda item: private.outside_vmap(lambda whole: whole - whole[0], [item], base))
    np.testing.assert_array_equal(jax.vmap(inner, in_axes=1)(x), x.T - x.T[0])


def test_an_nnx_copy_may_change_under_a_trace():
    layer = nnx.Dropout(0.5)

    def changed_rate():
        copy = private.blank_nnx_copy(layer)
        copy.rate = 0.25
        return copy.rate

    assert (jax.jit(changed_rate)(), layer.rate) == (0.25, 0.5)
    assert {name for name in vars(layer) if name.startswith("_")} == set(private.NNX_BOOKKEEPING)


def test_equinox_wrappers_hold_the_model_in_known_fields():
    layer = eqx.nn.Linear(1, 1, key=jax.random.key(0))
    for wrapper in (eqx.filter_vmap(layer), eqx.filter_checkpoint(layer)):
        assert type(wrapper).__module__.startswith(private.EQUINOX_INTERNALS)
        assert any(eqx.tree_equal(getattr(wrapper, field, None), layer) for field in private.EQUINOX_WRAPPED)
    assert private.is_filter_jit(eqx.filter_jit(layer))
    assert not private.is_filter_jit(layer)


def test_an_ambiguous_sharding_has_an_error_of_its_own():
    mesh = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(np.ones(2, np.float32), jax.NamedSharding(mesh, jax.P("data")))
    with pytest.raises(private.ShardingTypeError):
        x @ x


def test_the_trace_and_the_settings_are_put_back():
    with cleanup.Block():
        private.keep_thread_state()
        private.Interceptor().active().__enter__()
        jax.enable_x64(True).__enter__()
        private.disable_jit()
        assert private.is_transformed() and jax.config.jax_enable_x64 and jax.config.jax_disable_jit
    assert not (private.is_transformed() or jax.config.jax_enable_x64 or jax.config.jax_disable_jit)


def test_a_copy_belongs_to_the_trace_of_its_original():
    def copied(x):
        copies = []
        jax.jit(lambda: copies.append(private.copy_in_own_trace(x)))()
        assert copies[0] is not x
        return copies[0]

    assert copied(jnp.array(2.0)) == jax.jit(copied)(2.0) == 2


def test_an_nnx_variable_keeps_its_array_in_a_known_slot():
    array = jnp.ones(2)
    assert vars(nnx.Variable)[private.NNX_VALUE].__get__(nnx.Param(array)) is array
