"""Architectures from `keras.applications`, with random weights, and a long run of calls on one model."""

import gc
import sys

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import unigrad as ug

from .oracle import CLASSES, Native, by_parameter, check_every_call, normal


class Keras(Native):
    array = staticmethod(tf.constant)

    def __init__(self, name, **options):
        def build():
            return getattr(keras.applications, name)(
                weights=None, input_shape=(32, 32, 3), classes=CLASSES, classifier_activation=None, **options
            )

        keras.utils.set_random_seed(0)
        self.model = build()
        # With the initial statistics, the signal dies out on its way through a deep random model.
        for layer in self.model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
                layer.beta.assign(0.1 * normal(*layer.beta.shape))  # at zero, a dead channel sits on the next kink
        self.model(normal(16, 32, 32, 3, seed=1), training=True)

        keras.config.set_floatx("float64")
        keras.config.set_dtype_policy("float64")
        try:
            self.twin = build()
        finally:
            keras.config.set_floatx("float32")
            keras.config.set_dtype_policy("float32")
        self.twin.set_weights(self.model.get_weights())

    def pullback(self, inputs, cotangent):
        x = tf.constant(inputs[0])
        with tf.GradientTape() as tape:
            tape.watch(x)
            logits = self.model(x)
        weights = tf.constant(cotangent(logits.numpy()))
        return [grad.numpy() for grad in tape.gradient(logits, [x, *self.model.trainable_variables], weights)]

    def in_order(self, grads):
        return by_parameter(grads, self.model.trainable_variables)

    def logits64(self, inputs, shifts):
        pairs = zip(self.twin.trainable_variables, self.model.trainable_variables, shifts, strict=True)
        for copy, original, shift in pairs:
            copy.assign(original.numpy() + shift)
        return self.twin(inputs[0]).numpy()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileNet", {"alpha": 0.25}),
        pytest.param("MobileNetV3Small", {"include_preprocessing": False}, marks=pytest.mark.slow),
        pytest.param("ResNet50V2", {}, marks=pytest.mark.slow),
        pytest.param("EfficientNetV2B0", {"include_preprocessing": False}, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_application(name, options):
    check_every_call(Keras(name, **options), normal(2, 32, 32, 3))


def python_calls(run):
    """How many functions `run` calls: a measure of its work that a busy machine does not change."""
    events = []
    gc.disable()  # a collection would run finalisers
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
        gc.enable()
    return events.count("call") + events.count("c_call")


def test_a_thousand_calls_cost_the_same_at_the_end():
    model = keras.Sequential([keras.Input((1024,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])
    x = tf.constant(normal(32, 1024))  # one leaked gradient for each call would come to 100 MB
    total = tf.zeros_like(x)

    def call():
        nonlocal total
        total += ug.input_grad(model, x, loss=lambda output: tf.square(output))

    def state_after(calls):
        for _ in range(calls - 1):
            call()
        work = python_calls(call)
        gc.collect()
        objects = gc.get_objects()
        graphs = sum(issubclass(type(item), tf.Graph) for item in objects)
        return work, graphs, len(objects), psutil.Process().memory_info().rss

    start = state_after(200)
    work, graphs, objects, memory = np.subtract(state_after(800), start)
    assert work <= 0 and graphs <= 0
    assert objects < 200 and memory < 20e6

    with tf.GradientTape() as tape:
        tape.watch(x)
        output = tf.square(model(x))
    np.testing.assert_allclose(total / 1000, tape.gradient(output, x), rtol=1e-3, atol=1e-6)
