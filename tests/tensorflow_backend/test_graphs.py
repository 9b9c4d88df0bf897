"""Calls inside TensorFlow's graphs and strategies, and the graphs that unigrad makes itself."""

import functools
import gc
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks

import unigrad as ug
from unigrad.prepared import contest

X = np.float32([[1, 2], [3, 4], [5, 6]])


def linear():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])


def scaled(fn):
    return ug.Functional(fn, tf.Variable(tf.ones(64)))


def test_grads_leave_a_function_with_their_methods(caplog):
    model = linear()
    with caplog.at_level(logging.WARNING):
        grads = tf.function(lambda x: ug.per_sample_grad(model, x, method="factored"))(X)
    assert isinstance(grads, ug.Grads)
    assert grads.method == "factored"
    assert_allclose(grads.flatten(), np.c_[X, np.ones(3)])
    assert "Mapping types" not in caplog.text


def test_sample_norms_that_stayed_in_a_function_say_so():
    model = linear()

    @tf.function
    def step(x):
        grads = ug.clipped_grad(model, x, max_norm=1.0)
        return grads, grads.sample_norms

    grads, norms = step(X)
    assert_allclose(norms, np.sqrt((X**2).sum(1) + 1), rtol=1e-6)
    with pytest.raises(ug.UnsupportedError, match="Return it beside"):
        _ = grads.sample_norms


def test_grads_as_a_loops_carry():
    model = linear()

    def add(i, total):
        return i + 1, tf.nest.map_structure(tf.add, total, ug.param_grad(model, tf.constant(X)))

    start = ug.param_grad(model, tf.constant(X))
    _, total = tf.function(lambda: tf.while_loop(lambda i, _: i < 2, add, (0, start)))()
    assert_allclose(total.flatten(), [27, 36, 9])


@pytest.mark.parametrize("loss", ["mse", "cross_entropy", "binary_cross_entropy"])
def test_an_unknown_batch_size(loss):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    y = np.int32([0, 1, 1]) if loss == "cross_entropy" else X / 7

    def both(x, y):
        return ug.input_grad(model, x, y, loss=loss), ug.param_grad(model, x, y, loss=loss).flatten()

    specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in (X, y)]
    for got, expected in zip(tf.function(both, input_signature=specs)(X, y), both(X, y), strict=True):
        assert_allclose(got, expected, rtol=1e-5)


def test_autograph_reaches_the_users_function():
    def branching(x):
        if tf.reduce_sum(x) > 0:
            return x * x
        return -x

    gradient = tf.function(lambda x: ug.input_grad(branching, x))
    assert_allclose(gradient(X), 2 * X)
    assert_allclose(gradient(-X), -1)


class Shift(tf.Module):
    def __init__(self):
        self.weight = tf.Variable([1.0, 1.0])

    def __call__(self, x):
        return x @ self.weight[:, None]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("build", [linear, Shift])
def test_mirrored_strategy(build, traced):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = build()
    shards = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(X * (1 + replica.replica_id_in_sync_group))
    )

    def step(x):
        rows = ug.per_sample_grad(model, x, method="factored").flatten()[:, :2]
        return ug.input_grad(model, x), ug.param_grad(model, x), rows

    def run():
        return strategy.experimental_local_results(strategy.run(step, (shards,)))

    for factor, (by_input, grads, rows) in enumerate(tf.function(run)() if traced else run(), 1):
        assert_allclose(by_input, 1)
        assert_allclose(grads.flatten()[:2], factor * X.sum(0))
        assert_allclose(rows, factor * X)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: keras.layers.Conv2D(2, 2),
        lambda: keras.layers.DepthwiseConv2D(2),
        lambda: keras.layers.Dense(2),
        lambda: keras.layers.EinsumDense("...c,cd->...d", 2),
    ],
)
def test_input_grad_computes_no_weight_gradient(layer):
    model, x, ran = layer(), tf.ones((1, 4, 4, 5)), []
    model.build(x.shape)

    def note(op_type, inputs, attributes, outputs, *_, **__):
        ran.extend((op_type, output.shape.num_elements()) for output in outputs if output.dtype.is_floating)

    op_callbacks.add_op_callback(note)
    try:
        ug.input_grad(model, x)
    finally:
        op_callbacks.remove_op_callback(note)
    size = np.prod(model.kernel.shape)
    assert {op for op, count in ran if count == size} == {"ReadVariableOp"}


def test_mirrored_statistics_stay_as_they_were():
    strategy, x = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tf.constant(X)
    with strategy.scope():
        norm = keras.layers.BatchNormalization()
        norm.build(X.shape)
        assert_allclose(ug.input_grad(norm, x, training=True), 0, atol=1e-6)
        with pytest.raises(ug.UnsupportedError, match="outside the scope"):
            ug.param_grad(norm, x)
    assert_allclose(ug.param_grad(norm, x, training=True)["beta"], 3)
    results = strategy.run(lambda: ug.param_grad(norm, x, training=True)["beta"])
    assert_allclose(strategy.experimental_local_results(results), 3)
    assert_allclose(strategy.experimental_local_results(norm.moving_mean.value), 0)


class Traced(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = keras.layers.BatchNormalization(momentum=0.5), keras.layers.Dropout(0.5, seed=0)
        self.norm.build(X.shape)
        self.built = True

    @tf.function
    def call(self, x, training=False):
        return self.drop(self.norm(x, training=training), training=training)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_keras_model_with_a_function_inside(prepared):
    model, x = Traced(), tf.constant(X)
    step = ug.prepare(ug.param_grad, model) if prepared else functools.partial(ug.param_grad, model)
    for _ in range(2):
        step(x, training=True)
    assert_allclose(model.norm.moving_mean.numpy(), 0)
    assert model.drop.seed_generator.state.numpy()[1] == 2
    with pytest.raises(ug.UnigradError, match="batch statistics"):
        ug.per_sample_grad(model, x, training=True)
    step(x, training=True, update_state=True)
    assert_allclose(model.norm.moving_mean.numpy(), X.mean(0) / 2)
    model(x, training=True)  # The trace that was made during our call still updates.
    assert_allclose(model.norm.moving_mean.numpy(), X.mean(0) * 3 / 4)


RECURRENT = {
    "last": lambda: keras.layers.SimpleRNN(2),
    "backwards": lambda: keras.layers.SimpleRNN(2, return_sequences=True, go_backwards=True),
    "both_ways": lambda: keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True)),
    "unrolled": lambda: keras.layers.Bidirectional(keras.layers.SimpleRNN(2, return_sequences=True, unroll=True)),
}


@pytest.mark.filterwarnings("ignore:.*does not support masking")  # Keras: the mask ends at this layer.
@pytest.mark.parametrize("name", RECURRENT)
def test_an_unrolled_recurrence_keeps_its_mask(name):
    model = keras.Sequential([keras.layers.Embedding(3, 2, mask_zero=True), RECURRENT[name]()])
    ids = np.int32([[1, 2, 0], [0, 1, 0], [2, 0, 1], [0, 0, 0]])
    fast, slow = (ug.per_sample_grad(model, ids, method=method).flatten() for method in ("factored", "loop"))
    assert_allclose(fast, slow, atol=1e-5)


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
def test_a_keras_loss_clips_probabilities_in_a_graph_as_it_does_eagerly(bind):
    model = ug.Functional(lambda w, x: tf.nn.softmax(w * x), tf.Variable(1.0))
    x, labels = np.float32([[0, 30], [0, 1]]), np.float32([[1, 0], [1, 0]])
    rows = bind(ug.per_sample_grad, model, loss=keras.losses.CategoricalCrossentropy(), method="vmap")(x, labels)
    assert_allclose(rows["params"], [0, 1 / (1 + np.exp(-1))], atol=1e-6)


class Halving(keras.layers.Layer):
    """Halves its weight and then multiplies by its square, with one of the two in an inner graph."""

    def __init__(self, inner):
        super().__init__()
        self.w = self.add_weight(shape=(), initializer="ones", name="w")

        def halve():
            self.w.assign(self.w / 2)

        def apply(x):
            return x * self.w**2

        self.halve = tf.function(halve) if inner == "write" else halve
        self.apply = tf.function(apply) if inner == "read" else apply
        if inner == "branch":
            self.halve = lambda: tf.cond(self.w > 0, halve, lambda: None)

    def call(self, x):
        self.halve()
        return self.apply(x)


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
@pytest.mark.parametrize("inner", ["write", "read", "branch"])
def test_a_weight_that_is_written_around_an_inner_graph(inner, bind):
    layer = Halving(inner)
    call = bind(ug.param_grad, layer)
    for _ in range(2):
        assert_allclose(call(X)["w"], X.sum())
        assert layer.w.numpy() == 1


def test_a_variable_that_a_function_takes_cannot_select_among_its_like():
    weights, x = {"a": tf.Variable(2.0), "b": tf.Variable(3.0)}, tf.constant(1.0)

    def slope(params, weights=weights):
        model = ug.Functional(lambda p, x: x * p["a"] * p["b"] ** 2, weights)
        return ug.param_grad(model, x, params=params).flatten()

    with pytest.raises(ug.UnigradError, match="params='a'"):
        tf.function(lambda v: slope(v))(weights["a"])
    by_name, all_passed = tf.function(lambda name: slope(name)), tf.function(slope)
    for name, expected in (("a", 9), ("b", 12)):
        assert_allclose(by_name(name), expected)
        assert_allclose(all_passed(weights[name], weights), expected)
        assert_allclose(tf.function(lambda name=name: weights[name] * 0 + slope(weights[name]))(), expected)


@pytest.mark.parametrize("traced", [False, True])
def test_a_roll_along_a_negative_axis_stays_in_its_sample(traced):
    def roll(x):
        return tf.roll(x, tf.cast(x[0, 0, 0], tf.int32), -2)

    roll, x = tf.function(roll) if traced else roll, np.arange(1.0, 19, dtype="float32").reshape(3, 3, 2) // 5 + 1
    model = ug.Functional(lambda w, x: w * roll(x), tf.Variable(tf.ones((3, 2))))
    expected = [np.roll(row, int(row[0, 0]), 0) for row in x]
    assert_allclose(ug.per_sample_grad(model, x, method="vmap")["params"], expected)


def test_a_vectorised_jacobian_through_a_roll():
    assert_allclose(ug.jacobian(lambda x: tf.roll(x, 1, -1), tf.ones(64)), np.roll(np.eye(64), 1, 0))


def test_mixed_precision():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, dtype="mixed_bfloat16")])
    rows = ug.per_sample_grad(model, tf.constant(X), method="factored")["0.kernel"]
    assert rows.dtype == tf.float32
    assert_allclose(rows[..., 0], X)


def test_a_sparse_input_is_not_shared_quietly():
    with pytest.raises(ug.UnigradError, match="Only dense arrays"):
        ug.per_sample_grad(linear(), tf.sparse.from_dense(X), tf.ones((3, 1)), loss="mse")


def test_native_tapes_keep_tensorflows_rules():
    x = tf.constant([0.3])
    assert_allclose(ug.input_grad(tf.round, x), 0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.round(x)
    assert tape.gradient(y, x) is None


def test_conv3d_without_a_data_format():
    gradient = ug.input_grad(lambda x: tf.nn.convolution(x, tf.ones((1, 1, 1, 1, 2))), tf.ones((1, 2, 2, 2, 1)))
    assert_allclose(gradient, 2)


def test_a_missing_derivative_is_named():
    with pytest.raises(ug.UnsupportedError, match="MatrixLogarithm"):
        ug.input_grad(lambda z: tf.abs(tf.linalg.logm(z)), tf.eye(2, dtype=tf.complex64))


@pytest.fixture
def seeded():
    tf.random.set_seed(0)
    yield
    tf.random.set_seed(None)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_global_seed_does_not_repeat_masks(seeded, prepared):
    model, ones = scaled(lambda w, x: tf.nn.dropout(x, 0.5) * w), np.ones((4, 64), "float32")
    options = {"method": "vmap", "chunk_size": 2}
    step = ug.prepare(ug.per_sample_grad, model, **options)
    calls = [step(ones) if prepared else ug.per_sample_grad(model, ones, **options) for _ in range(3)]
    assert len(np.unique(np.concatenate([grads["params"] for grads in calls]), axis=0)) == 12


@pytest.mark.parametrize("source", ["keras", "generator"])
def test_hidden_generators_draw_for_each_sample(source):
    generator = tf.random.Generator.from_seed(0)
    draw = keras.random.normal if source == "keras" else generator.normal
    step = ug.prepare(ug.per_sample_grad, scaled(lambda w, x: w * x * draw((64,))))
    rows = np.concatenate([step(np.ones((3, 64), "float32"))["params"] for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 6


def test_py_function_is_looped():
    model = ug.Functional(lambda w, x: tf.py_function(tf.square, [w * x], tf.float32), tf.Variable([1.0, 1.0]))
    assert_allclose(ug.prepare(ug.per_sample_grad, model)(X)["params"], 2 * X**2)


def test_a_tensor_parameter_in_a_closure_counts_when_prepared():
    w = tf.constant(3.0)
    step = ug.prepare(ug.param_grad, ug.Functional(lambda w, x: w * x, w), loss=lambda y: y + w**2)
    assert_allclose(step(tf.constant(2.0))["params"], 8)


def test_xla_gives_the_same_values_and_still_refuses_a_bad_index(monkeypatch):
    verdicts = iter([True])
    monkeypatch.setattr(contest, "is_faster", lambda *_: next(verdicts))
    table = tf.Variable(tf.ones((3, 2)))
    step = ug.prepare(ug.per_sample_grad, ug.Functional(lambda w, ids: tf.gather(w, ids) ** 2, table))
    for scale in range(1, 5):
        table.assign(scale * tf.ones((3, 2)))
        assert_allclose(step(np.int32([[0, 0], [1, 2]]))["params"][..., 0], scale * np.array([[4, 0, 0], [0, 2, 2]]))
    assert next(verdicts, None) is None
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        step(np.int32([[0, 3], [1, 2]]))


def test_direct_calls_leave_no_graphs_or_tensors_behind():
    model = linear()

    def held_after(calls):
        for _ in range(calls):
            ug.input_grad(model, X, loss=lambda y: y * y, training=True)
            ug.per_sample_grad(model, X, method="factored")
        gc.collect()
        kinds = (tf.Graph, tf.Tensor)
        return len(context.context().list_function_names()), sum(issubclass(type(x), kinds) for x in gc.get_objects())

    held_after(3)
    assert held_after(1) == held_after(3)


def test_a_step_tells_close_maxima_apart_in_a_second_derivative(monkeypatch):
    monkeypatch.setattr(contest, "is_faster", lambda *_: True)
    step = ug.prepare(ug.jvp, lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"))
    tangent = tf.reshape([10.0, 20, 30, 40], (1, 2, 2, 1))
    for last in (4.0, 4.0, 4.0, 4.0, 1.0001):  # XLA agrees while the maximum is clear.
        assert step(tf.reshape([1, 1, 1, last], (1, 2, 2, 1)), tangent).numpy().item() == 40
