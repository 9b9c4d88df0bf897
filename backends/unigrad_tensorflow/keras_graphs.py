"""Keras's convolutions and recurrences, in forms that can be vectorised. Elsewhere they stay Keras's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from unigrad.errors import Defeated
from unigrad_tensorflow import rules
from unigrad_tensorflow.keras import private

MAX_UNROLLED = 128  # Tracing takes time in proportion.

_thread = threading.local()


@contextmanager
def in_the_open() -> Iterator[None]:
    before, _thread.vectorising = getattr(_thread, "vectorising", False), True
    try:
        yield
    finally:
        _thread.vectorising = before


def _rnn(native: Any) -> Any:
    """The vectoriser fails on the gradient of Keras's loop. Unrolled, each step has taps of its own too."""

    def rnn(*args: Any, **options: Any) -> Any:
        if getattr(_thread, "vectorising", False):
            steps = options.get("input_length")
            if not isinstance(steps, int) or steps > MAX_UNROLLED:
                raise Defeated(f"a recurrent layer is unrolled for at most {MAX_UNROLLED} steps, and has {steps}")
            options["unroll"] = True
        return native(*args, **options)

    return rnn


def _conv(native: Any) -> Any:
    """Keras leaves grouped and channels-first convolutions to XLA, which the vectoriser drops."""

    def conv(
        inputs: Any,
        kernel: Any,
        strides: Any = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Any = 1,
    ) -> Any:
        if not getattr(_thread, "vectorising", False):
            return native(inputs, kernel, strides, padding, data_format, dilation_rate)
        images, kernel = tf.convert_to_tensor(inputs), tf.convert_to_tensor(kernel)
        rank = len(kernel.shape) - 2
        stride, dilation = ((x,) * rank if isinstance(x, int) else tuple(x) for x in (strides, dilation_rate))
        if (data_format or keras.config.image_data_format()) == "channels_first":
            images = keras.ops.moveaxis(images, 1, -1)
            return keras.ops.moveaxis(conv(images, kernel, stride, padding, "channels_last", dilation), -1, 1)
        options = (stride, padding, "channels_last", dilation)
        groups = images.shape[-1] // kernel.shape[-2]
        if groups == 1:
            return native(images, kernel, *options)
        if kernel.shape[-2] == 1 and rank < 3 and len(set(stride)) == 1:
            return keras.ops.depthwise_conv(images, tf.reshape(kernel, (*kernel.shape[:-2], groups, -1)), *options)
        kernel = tf.identity(kernel)
        parts = zip(tf.split(images, groups, -1), tf.split(kernel, groups, -1), strict=True)
        output = tf.concat([native(*part, *options) for part in parts], -1)
        rules.declare(kernel, rules.convolution(images, output, kernel.shape[:-2], stride, dilation, groups))
        return output

    return conv


private.wrap_operations(conv=_conv, rnn=_rnn)
