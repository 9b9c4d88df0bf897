import functools

import keras
import pytest
import tensorflow as tf

import unigrad as ug

from .expected import CALLS, LOSS, WEIGHT, X, Y, assert_close, expected, flat

HALVES = (slice(4), slice(4, None))


@pytest.fixture(scope="module")
def strategy():
    # The default reduction between CPU devices is the same, but says so in a warning.
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


@pytest.fixture
def model(strategy):
    with strategy.scope():
        model = keras.layers.Dense(4, use_bias=False)
        model.build((None, 6))
        return ug.assign(model, {"kernel": WEIGHT})


def shards(strategy):
    return next(iter(strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y)))))


@pytest.mark.parametrize("way", ["direct", pytest.param("prepared", marks=pytest.mark.slow), "in a graph"])
@pytest.mark.parametrize("op", CALLS, ids=lambda op: op.__name__)
def test_each_replica_takes_its_shard(op, way, strategy, model):
    call = (ug.prepare if way == "prepared" else functools.partial)(op, model, loss=LOSS, **CALLS[op])

    def step(x, y):
        return strategy.run(lambda x, y: flat(call(x, y)), (x, y))

    results = (tf.function(step) if way == "in a graph" else step)(*shards(strategy))
    for index, (result, half) in enumerate(zip(strategy.experimental_local_results(results), HALVES, strict=True)):
        assert_close(result, expected(op, X[half], Y[half], name="kernel"))
        assert way == "in a graph" or result.device.endswith(f"CPU:{index}")


def test_a_training_step_equals_that_on_one_device(strategy, model):
    with strategy.scope():
        optimiser = keras.optimizers.SGD(0.1)

    def step(x, y):
        optimiser.apply_gradients(ug.clipped_grad(model, x, y, loss=LOSS, **CALLS[ug.clipped_grad]).tree())

    tf.function(lambda x, y: strategy.run(step, (x, y)))(*shards(strategy))
    for copy in strategy.experimental_local_results(model.kernel.value):
        assert_close(copy.numpy().ravel(), WEIGHT.ravel() - 0.1 * expected(ug.clipped_grad, X, Y))
