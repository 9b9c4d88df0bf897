"""Keras in unigrad's own graphs: vectorisable, and still the function that it is eagerly. Elsewhere it is unchanged."""

from typing import Any

import keras
import tensorflow as tf

from unigrad_tensorflow import graphs, recurrences, rules
from unigrad_tensorflow.keras import private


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
        if not graphs.is_vectorising():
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


TRACING = [private.logits_wrap(graphs.hiding_the_activation)]
VECTORISING = private.operation_wraps(conv=_conv, rnn=recurrences.unrolling)
