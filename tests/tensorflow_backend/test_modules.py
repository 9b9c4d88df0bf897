"""`tf.Module`."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import unigrad as ug
from tests.tensorflow_backend.test_keras import Centring as KerasCentring

X = np.float32([[1, 2], [3, 4], [5, 6]])


class Scale(tf.Module):
    """Counts its calls, and doubles in training."""

    def __init__(self, trainable=True):
        self.weight = tf.Variable([2.0, 3.0], trainable=trainable)
        self.calls = tf.Variable(0, trainable=False)

    def __call__(self, x, training=False):
        self.calls.assign_add(1)
        return x * self.weight * (2 if training else 1)


class Chain(tf.Module):
    def __init__(self, *parts):
        self.parts = list(parts)

    def __call__(self, x):
        for part in self.parts:
            x = part(x)
        return x


class Lazy(tf.Module):
    def __call__(self, x):
        if not hasattr(self, "weight"):
            self.weight = tf.Variable(tf.ones(x.shape[-1]))
        return x * self.weight


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("op", [ug.param_grad, ug.per_sample_grad])
def test_writes_are_undone_unless_asked_for(op, prepared):
    model = Scale()
    for update_state in (False, True):
        options = {"update_state": update_state}
        grads = ug.prepare(op, model, **options)(X) if prepared else op(model, X, **options)
        assert_allclose(grads["weight"], X.sum(0) if op is ug.param_grad else X)
        assert model.calls.numpy() == update_state


def test_writes_are_undone_after_an_error():
    model = Scale()
    with pytest.raises(tf.errors.InvalidArgumentError):
        ug.input_grad(model, np.ones(5, "float32"))
    assert model.calls.numpy() == 0


def test_training_and_hooks_reach_inner_modules():
    model = Chain(Scale(), Scale())
    activation, grad = ug.layer_grad(model, X, layers="parts.0", training=True)["parts.0"]
    assert_allclose(activation, X * [4, 6])
    assert_allclose(grad, [[4, 6]] * 3)
    assert type(model.parts[0]) is Scale
    assert_allclose(model(X), X * [4, 9])


def test_training_that_nothing_takes_is_refused():
    with pytest.raises(ug.UnigradError, match="takes `training`"):
        ug.input_grad(Chain(tf.sin), X, training=True)


def test_a_frozen_variable_can_be_selected():
    assert_allclose(ug.param_grad(Scale(trainable=False), X, params="weight")["weight"], X.sum(0))


def test_lazy_variables_and_keras_layers_inside():
    model = Chain(Lazy(), keras.layers.Dense(1, kernel_initializer="ones"))
    grads = ug.param_grad(model, X)
    assert list(grads) == ["parts.0.weight", "parts.1.kernel", "parts.1.bias"]
    assert_allclose(grads["parts.0.weight"], X.sum(0))


def test_a_variable_made_in_mid_call_is_not_left_out_quietly():
    model = Lazy()
    model.other = tf.Variable(1.0)
    with pytest.raises(ug.UnigradError, match="Call the module once first"):
        ug.param_grad(model, X)


class Centring(tf.Module):
    """Sets its shift from the first batch, and notes that in an attribute or in a variable."""

    def __init__(self, note, lazy):
        self.ready = tf.Variable(False, trainable=False) if note == "variable" else False
        if not lazy:
            self.shift = tf.Variable(tf.zeros(2))

    def __call__(self, x):
        if not hasattr(self, "shift"):
            self.shift = tf.Variable(tf.zeros(2))
        if isinstance(self.ready, tf.Variable):
            self.shift.assign(tf.where(self.ready, self.shift, tf.reduce_mean(x, 0)))
            self.ready.assign(True)
        elif not self.ready:
            self.shift.assign(tf.reduce_mean(x, 0))
            self.ready = True
        return (self.shift - x) ** 2


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("note", "lazy"), [("attribute", False), ("attribute", True), ("variable", False)])
def test_a_module_that_initialises_itself_is_lazy(note, lazy, prepared):
    model = Centring(note, lazy)
    step = ug.prepare(ug.per_sample_grad, model)
    for x in (X, X + 1):
        assert_allclose((step(x) if prepared else ug.per_sample_grad(model, x))["shift"], 2 * (X.mean(0) - x))
        assert_allclose(model.shift, X.mean(0))


def test_a_trace_of_the_users_leaves_such_a_module_to_its_first_plain_call():
    model = Centring("attribute", lazy=False)
    assert_allclose(tf.function(lambda x: ug.input_grad(model, x))(X), 2 * (X - X.mean(0)))
    model(X + 1)
    assert_allclose(model.shift, X.mean(0) + 1)


def test_such_a_layer_cannot_be_built_in_a_trace_of_the_users():
    for model in (Chain(Centring("attribute", lazy=False), Chain()), KerasCentring("attribute")):
        with pytest.raises(ug.UnigradError, match="Call the model once first"):
            tf.function(functools.partial(ug.input_grad, model))(X)


class Exported(tf.Module):
    def __init__(self):
        self.scale, self.random = Scale(), tf.random.Generator.from_seed(0)

    @tf.function
    def __call__(self, x, training=False):
        return self.scale(x, training)

    @tf.function(input_signature=[tf.TensorSpec((None, 2))])
    def noisy(self, x):
        return x * self.random.normal((2,))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    model, folder = Exported(), str(tmp_path_factory.mktemp("saved"))
    for training in (False, True):
        model.__call__.get_concrete_function(tf.TensorSpec((None, 2)), training)
    tf.saved_model.save(model, folder)
    return tf.saved_model.load(folder)


@pytest.mark.parametrize("training", [False, True])
def test_a_loaded_model(loaded, training):
    assert list(ug.parameters(loaded)) == ["scale.weight"]
    for call in (ug.param_grad, ug.per_sample_grad):
        expected = (X.sum(0) if call is ug.param_grad else X) * (1 + training)
        assert_allclose(call(loaded, X, training=training)["scale.weight"], expected)
        assert_allclose(ug.prepare(call, loaded, training=training)(X)["scale.weight"], expected)
    assert loaded.scale.calls.numpy() == 0


def test_a_loaded_model_as_a_part(loaded):
    assert_allclose(ug.param_grad(Chain(loaded), X, training=True)["parts.0.scale.weight"], 2 * X.sum(0))


def test_a_loaded_generator_advances(loaded):
    model = ug.Functional(lambda model, x: model.noisy(x), loaded)
    assert (ug.input_grad(model, X) != ug.input_grad(model, X)).all()


def test_an_exported_keras_model(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.export(tmp_path, verbose=False)
    served = ug.Functional(lambda model, x: model.serve(x), tf.saved_model.load(str(tmp_path)))
    for loaded in (served, keras.layers.TFSMLayer(str(tmp_path))):
        assert_allclose(ug.per_sample_grad(loaded, X, method="vmap").flatten(), np.c_[X, np.ones(3)])
