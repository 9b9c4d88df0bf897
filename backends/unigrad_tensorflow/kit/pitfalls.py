"""Checks that only TensorFlow and Keras can meet."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import unigrad as ug
from unigrad.conformance.kit import Function
from unigrad.conformance.trial import Trial, require


def bilinear_resize(t: Trial) -> None:
    """Each of the four outputs is the one input."""
    model, x = keras.layers.UpSampling2D(interpolation="bilinear"), t.array(np.ones((1, 1, 1, 1)))
    t.expect(np.ones((1, 2, 2, 1, 1, 1, 1, 1)), ug.jacobian, model, x)
    t.expect(np.ones((1, 2, 2, 1)), ug.jvp, model, x, x)
    t.expect(np.full((1, 1, 1, 1), 8), ug.hvp, model, x, loss=tf.square, vector=x)


def hsv_on_one_of_two_paths(t: Trial) -> None:
    """For a hue h below 1/6, the channels sum to v (3 - 2 s + 6 h s)."""
    h, s, v = 0.1, 0.5, 0.8
    slopes = np.array([6 * s * v, v * (6 * h - 2), 3 - 2 * s + 6 * h * s])
    t.expect(slopes + 1, ug.input_grad, lambda x: tf.image.hsv_to_rgb(x) + x, t.array([h, s, v]))


def no_derivative_on_one_of_two_paths(t: Trial) -> None:
    try:
        t.bind(ug.input_grad, lambda x: tf.math.zeta(x, 1.0) + x)(t.array([2, 3]))
    except ug.UnsupportedError as error:
        require("Zeta" in str(error), f"the message should name the operation: {error}")
    else:
        require(False, "a missing derivative was taken for zero")


def recomputed_dropout(t: Trial) -> None:
    """On ones, the gradient of the sum is the output."""
    with keras.RematScope(mode="full"):
        layer = keras.layers.Dropout(0.5, seed=1)
    function = tf.recompute_grad(lambda x: tf.nn.dropout(x, 0.5))
    for model, options in ((layer, {"training": True}), (function, {})):
        value, gradient = t.bind(ug.input_grad, model, with_value=True, **options)(t.array(np.ones((1, 64))))
        require(set(t.kit.numpy(value.output).flat) == {0, 2}, "nothing was dropped")
        t.match(gradient, t.kit.numpy(value.output))


def labels_that_do_not_sum_to_one(t: Trial) -> None:
    def fused(logits: Any, labels: Any) -> Any:
        return tf.nn.softmax_cross_entropy_with_logits(labels, logits)

    logits, labels = t.array([[0, 0]]), t.array([[3, 0]])
    for loss in (keras.losses.CategoricalCrossentropy(from_logits=True), fused):
        t.expect(np.array([[-1.5, 1.5]]), ug.input_grad, tf.identity, logits, labels, loss=loss)
        t.expect(np.array([[0.75, -0.75]]), ug.hvp, tf.identity, logits, labels, loss=loss, vector=t.array([[1, 0]]))


def keras_loss_on_float64(t: Trial) -> None:
    call = t.bind(ug.input_grad, keras.layers.Identity(dtype="float64"), loss=keras.losses.MeanSquaredError())
    gradient = call(t.array([[1 + 2**-40]], "float64"), t.array([[1]], "float64"))
    t.match(gradient, np.array([[2**-39]]), "float64")


def masked_bidirectional(t: Trial) -> None:
    """Each direction adds up the embeddings so far, and a padded step gives zero."""
    layers, ones = keras.layers, {"kernel_initializer": "ones", "recurrent_initializer": "ones"}
    with tf.device(t.kit.device):
        model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(3, 1, mask_zero=True)])
        model.add(layers.Bidirectional(layers.SimpleRNN(1, None, return_sequences=True, **ones)))
    tokens, rows = t.array(np.array([[1, 0, 0], [1, 2, 0]])), np.array([[0, 2, 0], [0, 3, 3]])[..., None]
    for method in ("factored", "vmap", "loop"):
        t.expect({"0.embeddings": rows}, ug.per_sample_grad, model, tokens, params="0", method=method)


def roll_along_a_negative_axis(t: Trial) -> None:
    x = np.arange(6.0).reshape(2, 3)
    with tf.device(t.kit.device):
        model = ug.Functional(lambda w, x: w * tf.roll(x, 1, -1), tf.Variable(tf.ones(3)))
    for method in ("factored", "vmap", "loop"):
        t.expect({"params": np.roll(x, 1, -1)}, ug.per_sample_grad, model, t.array(x), method=method)


def custom_gradient_once_vectorised(t: Trial) -> None:
    """The rule passes the gradient straight through `round`. With so many samples, a direct call vectorises."""
    function, x = tf.grad_pass_through(tf.round), t.array(np.full((80, 1), 1.75))
    t.expect(np.ones((80, 1, 1)), ug.jacobian, function, x, batched=True)
    with tf.device(t.kit.device):
        model = ug.Functional(lambda w, x: w * function(x), tf.Variable([1.0]))
    t.expect(np.ones((80, 1)), ug.input_grad, lambda x: ug.per_sample_grad(model, x)["params"], x)


_CHECKS = (
    custom_gradient_once_vectorised,
    roll_along_a_negative_axis,
    keras_loss_on_float64,
    masked_bidirectional,
    bilinear_resize,
    hsv_on_one_of_two_paths,
    no_derivative_on_one_of_two_paths,
    recomputed_dropout,
    labels_that_do_not_sum_to_one,
)
EXTRAS: dict[str, Function] = {check.__name__: check for check in _CHECKS}
