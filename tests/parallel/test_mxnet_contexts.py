import functools

import pytest

import unigrad as ug

from .expected import CALLS, LOSS, WEIGHT, X, Y, assert_close, expected, flat

mx = ug.load("mxnet")
CONTEXTS = [mx.cpu(0), mx.cpu(1)]
HALVES = (slice(4), slice(4, None))


@pytest.fixture(params=["eager", "hybridized"])
def model(request):
    model = mx.gluon.nn.Dense(4, use_bias=False, in_units=6)
    model.initialize(mx.init.Constant(mx.nd.array(WEIGHT.T)), ctx=CONTEXTS)
    model.hybridize(request.param == "hybridized")
    return model


def shards():
    return zip(*(mx.gluon.utils.split_and_load(array, CONTEXTS) for array in (X, Y)), strict=True)


@pytest.mark.parametrize("make", [functools.partial, ug.prepare], ids=["direct", "prepared"])
@pytest.mark.parametrize("op", CALLS, ids=lambda op: op.__name__)
def test_each_shard_is_computed_on_its_context(op, make, model):
    call = make(op, model, loss=LOSS, **CALLS[op])
    for _ in range(2):
        for (x, y), context, half in zip(shards(), CONTEXTS, HALVES, strict=True):
            result = flat(call(x, y))
            assert result.context == context
            assert_close(result.asnumpy(), expected(op, X[half], Y[half], name="weight", transposed=True))


def test_a_trainer_adds_up_the_shards(model):
    trainer = mx.gluon.Trainer(model.collect_params(), "sgd", {"learning_rate": 0.1})
    for x, y in shards():
        ug.clipped_grad(model, x, y, loss=LOSS, **CALLS[ug.clipped_grad]).store()
    trainer.step(1)
    for copy in model.weight.list_data():
        assert_close(copy.asnumpy().T.ravel(), WEIGHT.ravel() - 0.1 * expected(ug.clipped_grad, X, Y))
