"""The operations that the factored path needs beyond the array API."""

import math
from collections.abc import Callable

import tensorflow as tf

from unigrad.contract.backend import Array, Arrays
from unigrad.contract.taps import Window
from unigrad_tensorflow import graphs

IN_RANGE = "unigrad_in_range"  # The name of a lookup whose indices need no check.


def cross_entropies(logits: Array, labels: Array) -> Array:
    """One operation, where the gradient of a gather would take dozens."""
    places = labels if labels.dtype in (tf.int32, tf.int64) else tf.cast(labels, tf.int32)
    last = tf.cast(tf.shape(logits)[1] - 1, places.dtype) if logits.shape[1] is None else logits.shape[1] - 1
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(tf.minimum(places, last), 0), logits, IN_RANGE)


def outer_product(rows: Array, columns: Array) -> Array:
    if rows.shape[1] == 1:
        return tf.reshape(rows, (-1, rows.shape[2], 1)) * columns
    product = tf.matmul(rows, columns, transpose_a=True)
    return graphs.unfused(product) if graphs.is_foreign() else product  # A step checks XLA's values itself.


def scatter_rows(indices: Array, rows: Array, size: int) -> Array:
    count = tf.shape(rows, tf.int64)[0]
    places = tf.cast(indices, tf.int64) + size * tf.range(count)[:, None]
    summed = tf.math.unsorted_segment_sum(rows, places, count * size)
    return tf.reshape(summed, (rows.shape[0] or count, size, rows.shape[2]))


def patches(images: Array, window: Window) -> Array:
    """Channels come last in every tap of this backend. Slices are faster than `extract_patches`."""
    if any(map(any, window.padding)):
        images = tf.pad(images, [(0, 0), *window.padding, (0, 0)])
    seen = tf.concat([images[:, *where] for where in window.slices(images.shape[1:-1])], -1)
    return tf.reshape(seen, (-1, math.prod(seen.shape[1:-1]), seen.shape[-1]))


def repeat_where(mask: Array, body: Callable[[Array, Arrays], Arrays], carry: Arrays) -> Arrays:
    """For a traced mask."""

    def step(index: Array, carry: Arrays) -> tuple[Array, Arrays]:
        new = tf.cond(mask[index], lambda: list(body(tf.reshape(index, (1,)), carry)), lambda: carry)
        return index + 1, [tf.ensure_shape(x, like.shape) for x, like in zip(new, carry, strict=True)]

    start, size = (tf.constant(0), list(carry)), mask.shape[0]
    if size == 1:
        return step(*start)[1]
    return tf.while_loop(lambda index, _: index < size, step, start, maximum_iterations=size)[1]
