"""Each way that a weight enters a graph gives the expected kind of tap, and the loop's gradient."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from unigrad import registry
from unigrad.contract.taps import Contraction, Convolution, Direct, Lookup

BATCH = 3


def dense_gradient(backend, tap, shape):
    if isinstance(tap, Direct):
        return tap.g[:, 0]
    a, g = tap.a, tap.g[:, 0]
    if isinstance(tap, Lookup):
        return backend.scatter_rows(tf.reshape(a, (BATCH, -1)), tf.reshape(g, (BATCH, -1, shape[1])), shape[0])
    if isinstance(tap, Contraction):
        left, weight, output = tap.equation.replace("->", ",").split(",")
        return np.einsum(f"...{left},...{output}->...{weight}", a, g)
    groups, taps = tap.window.groups, np.prod(tap.window.kernel)
    seen = backend.patches(tf.reshape(a, (-1, *a.shape[2:])), tap.window).numpy()
    seen = seen.reshape(BATCH, -1, taps, groups, a.shape[-1] // groups)
    return np.einsum("btkgc,btgo->bkcgo", seen, g.numpy().reshape(BATCH, -1, groups, g.shape[-1] // groups))


def conv(**options):
    return lambda x, w: tf.nn.convolution(x, w, **options)


def two_turns(x, w):
    return tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]


def depthwise(x, w):
    return tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME")


def rows(x, w):
    return tf.gather(w, tf.cast(x > 0, tf.int32))


USES = {
    "matmul": (tf.matmul, (4,), (4, 2), [Contraction]),
    "sequence": (tf.matmul, (5, 4), (4, 2), [Contraction]),
    "transposed": (lambda x, w: x @ tf.transpose(w), (4,), (4, 4), [Contraction]),
    "on the left": (
        lambda x, w: tf.matmul(w, x, transpose_a=True, transpose_b=True),
        (4,),
        (4, 2),
        [Contraction],
    ),
    "stack of matrices": (tf.matmul, (3, 5, 4), (3, 4, 2), [Contraction]),
    "broadcast stack": (tf.matmul, (1, 5, 4), (3, 4, 2), [Direct]),
    "tensordot": (lambda x, w: tf.tensordot(x, w, [[2, 1], [0, 2]]), (3, 4), (4, 2, 3), [Contraction]),
    "einsum": (lambda x, w: tf.einsum("...i,jik->...kj", x, w), (5, 4), (3, 4, 2), [Contraction]),
    "keras einsum": (
        lambda x, w: keras.ops.einsum("abcd,ecd->abe", x, w),
        (5, 3, 4),
        (2, 3, 4),
        [Contraction],
    ),
    "regrouped": (lambda x, w: x @ tf.reshape(tf.transpose(w), (4, 3)), (4,), (4, 3), [Direct]),
    "twice": (lambda x, w: tf.tanh(x @ w) @ w, (4,), (4, 4), [Contraction] * 2),
    "with decay": (lambda x, w: x @ w + tf.reduce_sum(w**2), (4,), (4, 2), [Contraction, Direct]),
    "scale": (lambda x, w: x * w, (5, 4), (4,), [Direct]),
    "loop": (two_turns, (4,), (4, 4), [Direct]),
    "function": (tf.function(lambda x, w: x @ w), (4,), (4, 2), [Direct]),
    "stopped": (lambda x, w: x @ tf.stop_gradient(w), (4,), (4, 2), []),
    "rows": (rows, (5,), (3, 2), [Lookup]),
    "tied rows": (
        lambda x, w: tf.matmul(rows(x, w), w, transpose_b=True),
        (5,),
        (3, 2),
        [Lookup, Contraction],
    ),
    "conv1d": (conv(strides=2, padding="SAME"), (8, 2), (3, 2, 4), [Convolution]),
    "conv2d": (conv(strides=2, padding="SAME"), (6, 7, 2), (3, 2, 2, 4), [Convolution]),
    "dilated": (conv(dilations=2, padding="SAME"), (6, 7, 2), (3, 2, 2, 4), [Convolution]),
    "conv3d": (
        conv(strides=2, padding="SAME", data_format="NDHWC"),
        (4, 5, 4, 2),
        (2, 3, 1, 2, 3),
        [Convolution],
    ),
    "explicit": (
        lambda x, w: tf.nn.conv2d(x, w, 1, [(0, 0), (2, 0), (1, 3), (0, 0)]),
        (4, 4, 2),
        (3, 2, 2, 4),
        [Convolution],
    ),
    "depthwise": (depthwise, (6, 7, 2), (3, 2, 2, 3), [Convolution]),
    "grouped": (lambda x, w: keras.ops.conv(x, w, 2, "same"), (6, 7, 4), (3, 2, 2, 6), [Convolution]),
    "one channel a group": (keras.ops.conv, (5, 5, 3), (3, 2, 1, 6), [Convolution]),
    "channels first": (
        partial(keras.ops.conv, data_format="channels_first"),
        (2, 5, 6),
        (3, 2, 2, 4),
        [Convolution],
    ),
    "grouped 1-D": (lambda x, w: keras.ops.conv(x, w, dilation_rate=2), (8, 4), (3, 2, 6), [Convolution]),
}


@pytest.mark.parametrize("use", USES)
def test_taps_sum_to_the_gradient(use):
    apply, sample_shape, shape, kinds = USES[use]
    backend, random = registry.get("tensorflow"), np.random.default_rng(0)
    x = tf.constant(random.normal(size=(BATCH, 1, *sample_shape)))
    weight = tf.Variable(random.normal(size=shape))

    def one_sample(sample, values):
        return tf.reduce_sum(tf.sin(apply(sample[0], values[0])))[None], []

    (taps,), _, _ = backend.tap(one_sample, [x], [weight], rules=True, graph=False, afford=lambda position: None)

    assert [type(tap) for tap in taps] == kinds
    got = sum(np.reshape(dense_gradient(backend, tap, shape), (BATCH, *shape)) for tap in taps)
    for index in range(BATCH):
        with tf.GradientTape() as tape:
            loss, _ = one_sample([x[index]], [weight])
        expected = tf.convert_to_tensor(tape.gradient(loss, weight, unconnected_gradients="zero"))
        np.testing.assert_allclose(got[index] if taps else 0, expected, atol=1e-10)
