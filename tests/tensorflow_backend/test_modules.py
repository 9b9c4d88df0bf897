"""`tf.Module`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import unigrad as ug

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
