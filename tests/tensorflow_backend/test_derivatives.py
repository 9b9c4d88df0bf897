"""Operations whose derivative TensorFlow lacks in part, or gets wrong, against finite differences."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import unigrad as ug

IMAGE, MATRIX = (2, 4, 4, 3), (3, 3)


def batch_norm(training, output, x):
    statistics = x[0, 0, 2], x[0, 0, 3] + 1
    options = {"is_training": training, "exponential_avg_factor": 0.7}
    return tf.compat.v1.nn.fused_batch_norm(x, x[0, 0, 0], x[0, 0, 1], *statistics, **options)[output]


def recomputed(x):
    closed_over = x * x
    return tf.recompute_grad(lambda y: tf.sin(y) * closed_over)(x)


OPERATIONS = {
    **{
        f"resize_{method}": (functools.partial(tf.image.resize, size=(3, 6), method=method), IMAGE)
        for method in ("bilinear", "bicubic", "nearest", "area", "lanczos3")
    },
    "antialiased": (lambda x: tf.image.resize(x, (2, 3), antialias=True), IMAGE),
    "hsv": (lambda x: tf.image.hsv_to_rgb(x) + x, IMAGE),
    "dark_rgb": (lambda x: tf.image.rgb_to_hsv(1e-6 * x), IMAGE),
    "max_pool_of_the_same_size": (lambda x: tf.nn.max_pool2d(x * x, 2, 1, "SAME"), IMAGE),
    "max_pool_3d_of_the_same_size": (lambda x: tf.nn.max_pool3d((x * x)[None], 2, 1, "SAME"), IMAGE),
    "average_pool": (lambda x: tf.nn.avg_pool2d(x, 2, 1, "SAME"), IMAGE),
    **{
        f"batch_norm_{'training' if training else 'inference'}_{name}": (
            functools.partial(batch_norm, training, output),
            IMAGE,
        )
        for training in (False, True)
        for output, name in enumerate(("output", "mean", "variance"))
    },
    "cross_entropy": (lambda x: tf.nn.softmax_cross_entropy_with_logits(x * x, 3 * x), MATRIX),
    "broadcast_labels": (lambda x: tf.nn.softmax_cross_entropy_with_logits(x[:1], 3 * x), MATRIX),
    "pad": (lambda x: tf.pad(x, [[1, 1], [0, 2]], constant_values=x[0, 0]), MATRIX),
    "range": (lambda x: tf.range(x[0, 0], x[0, 0] + 2.5), MATRIX),
    "recomputed": (recomputed, MATRIX),
}
QUICK = ("max_pool_of_the_same_size", "resize_bilinear", "batch_norm_inference_output", "cross_entropy", "recomputed")


def loss(output):
    return tf.reduce_sum(tf.sin(output))


@pytest.mark.parametrize("form", ["direct", "function", "prepared"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in OPERATIONS]
)
def test_first_and_second_derivatives(name, form):
    (plain, shape), random, step = OPERATIONS[name], np.random.default_rng(0), 1e-3
    x = tf.constant(random.permutation(np.linspace(0.11, 0.9, np.prod(shape))).reshape(shape), tf.float32)
    v = tf.constant(random.uniform(-1, 1, shape), tf.float32)
    model = tf.function(plain) if form == "function" else plain
    bind = ug.prepare if form == "prepared" else functools.partial
    gradient = bind(ug.input_grad, model, loss=loss)

    def check(got, function):
        expected = (function(x + step * v) - function(x - step * v)) / (2 * step)
        assert np.linalg.norm(got - expected) < 1e-2 * np.linalg.norm(expected)

    pushed = bind(ug.jvp, model)(x, v)
    check(pushed, plain)
    assert np.sum(gradient(x) * v) == pytest.approx(np.sum(np.cos(plain(x)) * pushed), rel=1e-4, abs=1e-5)
    check(bind(ug.hvp, model, loss=loss, vector=v)(x), gradient)


def shuffled(x):
    return tf.reduce_sum(tf.random.shuffle(x)) + x


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("call", ["input_grad", "jacobian", "jvp", "hvp", "per_sample_grad"])
def test_a_missing_derivative_raises_in_every_call(call, traced):
    function, x = tf.function(shuffled) if traced else shuffled, tf.ones((2, 3))
    model = ug.Functional(lambda w, x: function(w * x), tf.Variable(2.0))
    options = {"jvp": {"tangent": x}, "hvp": {"vector": x}, "per_sample_grad": {"method": "vmap"}}.get(call, {})
    with pytest.raises(ug.UnsupportedError, match="RandomShuffle"):
        getattr(ug, call)(model, x, **options)


@pytest.mark.parametrize("method", ["loop", "vmap"])
def test_a_missing_derivative_off_the_path_does_no_harm(method):
    model = ug.Functional(lambda w, x: w * tf.math.zeta(x, 1.0), tf.Variable(1.0))
    assert_allclose(ug.per_sample_grad(model, tf.fill((2, 1), 2.0), method=method)["params"], np.pi**2 / 6, rtol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("method", ["loop", "vmap", "factored"])
def test_recomputed_dropout_in_each_sample(method, traced):
    drop = tf.recompute_grad(lambda x: tf.nn.dropout(x, 0.5))
    drop = tf.function(drop) if traced else drop
    model = ug.Functional(lambda w, x: drop(w * x), tf.Variable(tf.ones(64)))
    value, rows = ug.per_sample_grad(model, tf.ones((3, 64)), method=method, with_value=True)
    assert_allclose(rows["params"], value.output)


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_function_keeps_tensorflows_rules_for_native_tapes(ours_first):
    function = tf.function(lambda z: tf.nn.softmax_cross_entropy_with_logits([[3.0, 0]], z))
    x = tf.zeros((1, 2))

    def native():
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        assert_allclose(tape.gradient(y, x), [[-2.5, 0.5]])

    def ours():
        assert_allclose(ug.input_grad(function, x), [[-1.5, 1.5]])

    for check in (ours, native, ours) if ours_first else (native, ours, native):
        check()
