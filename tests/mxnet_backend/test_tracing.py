"""The interception, the vectoriser and the private APIs under them."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unigrad as ug
from unigrad_mxnet import intercept, private

from .cases import Function, mx, nn

nd = mx.nd


def patched():
    return [getattr(owner, name) for owner, name, _ in (*intercept._in_calls(), *intercept._in_traces(None))]


def scaled(function):
    block = Function(lambda F, x, w: function(x * w), w=(1, 3, 4))
    block.initialize(mx.init.Normal(1))
    return block


def looped(block, x):
    return np.stack([ug.param_grad(block, x[i : i + 1]).flatten().asnumpy() for i in range(len(x))])


def test_patches_are_gone_after_a_call_that_raises():
    before = patched()
    with pytest.raises(ZeroDivisionError):
        ug.per_sample_grad(scaled(lambda x: 1 / 0), nd.ones((3, 3, 4)))
    assert patched() == before
    assert not mx.autograd.is_recording() and not mx.autograd.is_training()


def test_another_thread_runs_natively_meanwhile():
    seen = []

    def native():
        x = nd.ones(1)
        x.attach_grad()
        with mx.autograd.record():
            y = nd.BlockGrad(x)  # In a call this has no history, and `backward` would raise.
        y.backward()
        seen.append(x.grad.asscalar())

    def model(x):
        thread = threading.Thread(target=native)
        thread.start()
        thread.join()
        return x * 2

    assert ug.input_grad(model, nd.ones(1)).asscalar() == 2
    assert seen == [0]


VIEWS = {
    "row": lambda x: x[0][-1],
    "rows": lambda x: x[0][1:],
    "element": lambda x: x[0, 1, 2],
    "contiguous": lambda x: x[:, 1:3],
    "strided": lambda x: x[..., ::-2],
    "last": lambda x: x[:, -1, None],
    "reshape": lambda x: x.reshape((-1, 0), reverse=True).T,
    "iteration": lambda x: sum(i * row for i, row in enumerate(x[0])),
    "advanced": lambda x: x[:, [2, 0, 2]],
    "detach": lambda x: x * x.detach(),
    "copy": lambda x: x.copy().astype("float64").astype("float32"),
    "full": lambda x: x * nd.full((4,), 2) * nd.array([1, 2, 3, 4]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_what_bypasses_the_operators_is_traced(name, caplog):
    caplog.set_level("DEBUG", "unigrad")
    block, x = scaled(lambda x: VIEWS[name](x).sin()), nd.random.normal(shape=(3, 3, 4))
    step = ug.prepare(ug.per_sample_grad, block, method="factored")
    step(x + 1)
    assert_allclose(step(x).flatten().asnumpy(), looped(block, x), atol=1e-5)
    assert_allclose(ug.input_grad(block, x, create_graph=True).asnumpy(), ug.input_grad(block, x).asnumpy(), atol=1e-5)
    assert not caplog.messages


def written(x, value):
    with mx.autograd.pause():
        mask = nd.ones(x.shape)
        mask[0][1:] = value
    return x * mask


def through_cached_op(x):
    return nd.CachedOp(mx.sym.sin(mx.sym.var("x")))(x)


ESCAPES = {
    "branch": lambda x: x * (2 if x.sum() > 0 else 3),
    "write": lambda x: written(x, x[0][1:]),
    "host-write": lambda x: written(x, np.zeros((2, 4))),
    "dlpack": lambda x: x * nd.from_dlpack(x.to_dlpack_for_read()).copy(),
    "numpy-array": lambda x: mx.np.sin(x.as_np_ndarray()).as_nd_ndarray(),
    "cached-op": through_cached_op,
    "mask": lambda x: nd.contrib.boolean_mask(x[0].T, nd.array([1, 0, 0, 0]) + (x[0][0] > 0)) ** 2,
}


@pytest.mark.parametrize("name", ESCAPES)
def test_what_cannot_be_traced_takes_the_loop(name):
    block, x = scaled(ESCAPES[name]), nd.random.normal(shape=(4, 3, 4))
    step = ug.prepare(ug.per_sample_grad, block)
    step(-x)
    result = step(x)
    assert result.method == "loop"
    assert_allclose(result.flatten().asnumpy(), looped(block, x), atol=1e-5)


@pytest.mark.parametrize("name", ["numpy-array", "cached-op"])
def test_second_order_through_what_cannot_be_traced_is_refused(name):
    with pytest.raises(ug.UnsupportedError):
        ug.hvp(ESCAPES[name], nd.ones(2), vector=nd.ones(2))


def test_a_view_is_told_from_the_array_that_it_shows():
    call, array = object(), nd.ones(4)
    private.label_fresh([array], call)
    view = private.view(array, (2, 2))
    assert view.shape == (2, 2)
    assert private.is_whole(array) and not private.is_whole(view) and not private.is_whole(array[1:])
    assert [private.claim_fresh(a, call) for a in (view, array)] == [True, False]


def test_huge_results_are_ordinary_arrays():
    net = nn.HybridSequential()
    net.add(nn.Embedding(600, 512), nn.Dense(256))
    net.initialize()
    x = nd.array([[1, 1], [5, 599], [0, 7], [7, 0]])
    result = ug.per_sample_grad(net, x, method="factored")
    assert_allclose(result.flatten().asnumpy(), looped(net, x), atol=1e-5)
    for rows in result.values():
        rows[:] = 1
        assert rows.min().asscalar() == 1


def test_a_compiled_constant_is_not_handed_out():
    step = ug.prepare(ug.jacobian, lambda x: 3 * x)
    step(nd.ones(2))[:] = 7
    assert_allclose(step(nd.ones(2)).asnumpy(), 3 * np.eye(2))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("method", ["factored", "vmap"])
def test_compiled_gradients_that_sums_share(samples, method):
    def residual(F, x, a, b):
        for weight in (a, b, a):
            x = x + F.sin(F.FullyConnected(x, weight, num_hidden=4, no_bias=True, flatten=False))
        return x * x

    block, x = Function(residual, a=(4, 4), b=(4, 4)), nd.random.normal(shape=(samples, 3, 4))
    block.initialize(mx.init.Normal(0.5))
    block.hybridize()
    got = ug.prepare(ug.per_sample_grad, block, method=method)(x)
    assert_allclose(got.flatten().asnumpy(), looped(block, x), rtol=1e-4, atol=1e-4)
