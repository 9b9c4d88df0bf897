"""Keras 2, against a native tape."""

import functools

import numpy as np
import pytest
import tensorflow as tf
import tf_keras as keras
from numpy.testing import assert_allclose
from tf_keras import layers

import unigrad as ug

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
TOKENS = np.int32([[1, 2, 0], [2, 0, 0], [1, 1, 2], [0, 1, 0]])
close = functools.partial(assert_allclose, rtol=1e-4, atol=1e-5)


def sequential(*parts):
    return keras.Sequential([keras.Input((3,)), *parts])


def functional():
    x, shared = keras.Input((3,)), layers.Dense(3, "tanh")
    return keras.Model(x, layers.Dense(2, name="head")(tf.sin(shared(shared(x)))))


class Subclass(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = layers.Dense(3, "tanh"), {"last": layers.Dense(2)}
        self.scales = []
        self.scales.append(tf.Variable(2.0))

    def call(self, x):
        return self.scales[0] * self.blocks["last"](self.stem(x))


def recurrent(kind):
    both = layers.Bidirectional(kind(2, return_sequences=True))
    return keras.Sequential([layers.Embedding(3, 2, mask_zero=True), both, layers.GlobalAveragePooling1D()])


def convolutional():
    norms = layers.BatchNormalization(), layers.LayerNormalization()
    return sequential(layers.Reshape((3, 1, 1)), layers.Conv2D(3, (2, 1)), *norms, layers.Activation("tanh"))


MODELS = {
    "sequential": (lambda: sequential(layers.Dense(3, "tanh"), layers.Dense(2)), X),
    "functional": (functional, X),
    "subclass": (Subclass, X),
    "convolutional": (convolutional, X),
    "mixed": (lambda: sequential(layers.Dense(2, dtype="mixed_bfloat16")), np.round(X)),
    **{
        kind.__name__: (functools.partial(recurrent, kind), TOKENS)
        for kind in (layers.SimpleRNN, layers.GRU, layers.LSTM)
    },
}
QUICK = ("functional", "subclass", "SimpleRNN")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_every_weight_by_every_method(name):
    build, x = MODELS[name]
    model = build()
    grads = ug.param_grad(model, x)
    weights = [weight for _, weight in grads.tree()]
    assert sorted(map(id, weights)) == sorted(map(id, model.trainable_weights))

    def native(x):
        with tf.GradientTape() as tape:
            output = model(x)
        return np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in tape.gradient(output, weights)])

    close(grads.flatten(), native(x))
    rows = np.stack([native(row[None]) for row in x])
    for method in ("loop", "factored"):
        close(ug.per_sample_grad(model, x, method=method).flatten(), rows)
    close(ug.prepare(ug.per_sample_grad, model)(x).flatten(), rows)


def test_names_are_those_of_keras_3():
    assert list(ug.parameters(functional())) == ["0.kernel", "0.bias", "head.kernel", "head.bias"]
    names = ["scales.0", "stem.kernel", "stem.bias", "blocks.last.kernel", "blocks.last.bias"]
    assert list(ug.param_grad(Subclass(), X)) == names


@pytest.mark.parametrize("loss", [keras.losses.MeanAbsolutePercentageError(), keras.losses.get("mape")])
def test_a_loss_gets_the_targets_first(loss):
    count = X.size if isinstance(loss, keras.losses.Loss) else X.shape[1]
    close(ug.input_grad(layers.Identity(), X, X * 0 + 10, loss=loss), np.full(X.shape, -10 / count))


def test_a_loss_keeps_float64():
    x, y = np.array([[1 + 2**-40]]), np.ones((1, 1))
    assert ug.input_grad(layers.Identity(dtype="float64"), x, y, loss=keras.losses.MeanSquaredError()) == 2**-39


def test_a_step_follows_a_freeze_and_a_new_layer():
    model = sequential(layers.Dense(1), layers.Dense(1))
    step = ug.prepare(ug.param_grad, model)
    step(X)
    model.layers[0].trainable = False
    assert list(step(X)) == ["1.kernel", "1.bias"]
    model.add(layers.Dense(1, use_bias=False))
    assert list(step(X)) == ["1.kernel", "1.bias", "2.kernel"]
    assert list(ug.param_grad(model, X, params=model.layers[0])) == ["0.kernel", "0.bias"]


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
def test_statistics_move_only_when_asked(bind):
    norm = layers.BatchNormalization(momentum=0.5, name="norm")
    model = ug.Functional(lambda model, x: model(x), sequential(norm))
    close(bind(ug.input_grad, model, training=True)(X), 0)
    with pytest.raises(ug.UnigradError, match="'norm' is using batch statistics"):
        bind(ug.per_sample_grad, model, training=True)(X)
    close(norm.moving_mean, 0)
    bind(ug.input_grad, model, training=True, update_state=True)(X)
    close(norm.moving_mean, X.mean(0) / 2)


def test_a_part_that_is_called_in_inference_stays_so():
    x, base = keras.Input((3,)), sequential(layers.Dropout(0.5))
    close(ug.input_grad(keras.Model(x, base(x, training=False)), X, training=True), 1)
    assert set(ug.input_grad(base, np.tile(X, (9, 1)), training=True).flat) == {0, 2}


def test_several_inputs():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    close(ug.input_grad(keras.Model([a, b], a * b), (X, X + 1), wrt=0), X + 1)
    close(ug.input_grad(keras.Model({"a": a, "b": b}, a * b), {"a": X, "b": X + 1}, wrt="b"), X)


def test_a_hook_keeps_the_mask():
    model = keras.Sequential([layers.Embedding(3, 2, mask_zero=True, name="e"), layers.GlobalAveragePooling1D()])
    close(ug.layer_grad(model, TOKENS[:1], layers="e")["e"][1][0, :, 0], [0.5, 0.5, 0])


@pytest.mark.parametrize("bind", [functools.partial, ug.prepare])
def test_the_loss_can_add_the_models_own_losses(bind):
    model = sequential(layers.Dense(1, activity_regularizer="l2"))
    model(X + 1)
    (before,) = model.losses
    grads = bind(ug.param_grad, model, loss=lambda output: sum(model.losses))(X)
    close(grads["0.kernel"], 0.02 * X.T @ X @ model.layers[0].kernel.numpy() / len(X))
    assert model.losses[0] is before


def test_inside_a_module_and_with_one_inside():
    inner, outer = tf.Module(), tf.Module()
    inner.shift, outer.model = tf.Variable(1.0), sequential(layers.Dense(1), layers.Dense(1))
    outer.model.layers[0].inner = inner
    names = ["model.0.kernel", "model.0.bias", "model.0.inner.shift", "model.1.kernel", "model.1.bias"]
    assert list(ug.param_grad(ug.Functional(lambda outer, x: outer.model(x), outer), X)) == names


def test_a_port_and_the_reports():
    import keras as keras3

    model = sequential(layers.Dense(3, "tanh"), layers.LayerNormalization(), layers.Dense(2))
    parts = keras3.layers.Dense(3, "tanh"), keras3.layers.LayerNormalization(), keras3.layers.Dense(2)
    port = keras3.Sequential([keras3.Input((3,)), *parts])
    ug.copy_weights(model, port)
    close(port(X), model(X))
    assert ug.compare(model, port, X).ok
    assert ug.check_grad(model, X).ok
    assert "Dense" in str(ug.explain(model, X))


@pytest.mark.slow
def test_a_saved_model(tmp_path):
    model = sequential(layers.Dense(2), layers.BatchNormalization(), layers.Dense(1))
    model.compile("adam", "mse")
    model.train_on_batch(X, X[:, :1])
    model.save(tmp_path)
    for loaded in (tf.saved_model.load(str(tmp_path)), keras.models.load_model(tmp_path)):
        for training in (False, True):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(X, training=training)))
            expected = np.concatenate([np.ravel(g) for g in tape.gradient(loss, model.trainable_weights)])
            close(ug.param_grad(loaded, X, loss=tf.sin, training=training).flatten(), expected)
            model.set_weights([variable.numpy() for variable in loaded.variables])
        with pytest.raises(ug.UnigradError, match="batch statistics"):
            ug.per_sample_grad(loaded, X, training=True)
