import functools

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import unigrad as ug

from .expected import CALLS, LOSS, WEIGHT, X, Y, assert_close, expected, flat

ACROSS_SAMPLES = (ug.param_grad, ug.clipped_grad, ug.grad_gram)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(request.param,))
    with jax.set_mesh(mesh if request.param is AxisType.Explicit else None):
        yield mesh


def problem(mesh):
    model = ug.Functional(lambda weights, x: x @ weights["w"], {"w": jax.device_put(WEIGHT, NamedSharding(mesh, P()))})
    return model, *jax.device_put((X, Y), NamedSharding(mesh, P("batch")))


def assert_split(array):
    assert [shard.data.shape[0] for shard in array.addressable_shards] == [len(X) // 2] * 2


@pytest.mark.parametrize("way", [pytest.param("direct", marks=pytest.mark.slow), "prepared"])
@pytest.mark.parametrize("op", CALLS, ids=lambda op: op.__name__)
def test_rows_stay_sharded_and_sums_cover_all_shards(op, way, mesh):
    model, x, y = problem(mesh)
    make = functools.partial if way == "direct" else ug.prepare
    result = make(op, model, loss=LOSS, **CALLS[op])(x, y)
    assert_close(flat(result), expected(op, X, Y, name="w"))
    array = result["w"] if isinstance(result, ug.Grads) else result
    assert len(array.devices()) == 2
    if op not in ACROSS_SAMPLES:
        assert_split(array)


def test_direct_calls_stay_sharded(mesh):
    model, x, _ = problem(mesh)
    grads = ug.per_sample_grad(model, x)
    assert grads.method == "factored"
    assert_close(grads["w"], X[:, :, None].repeat(4, 2))
    assert_split(grads["w"])


def test_per_sample_jacobians_stay_sharded(mesh):
    model, x, _ = problem(mesh)
    blocks = ug.prepare(ug.jacobian, lambda x: model(x * x), batched=True)(x)
    assert_close(blocks, 2 * X[:, None] * WEIGHT.T)
    assert_split(blocks)
