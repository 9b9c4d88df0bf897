"""Gradient functions that stand in for TensorFlow's in unigrad's own backward passes.

Each is `rule(native, op, *cotangents)`, where `native` is TensorFlow's function, or `None`.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from unigrad.contract.taps import contraction_equation
from unigrad_tensorflow import images, private


def _flat(native: Any, op: Any, g: Any) -> Any:
    """TensorFlow gives `None`, as for a cut, where the derivative is a true zero."""
    return [tf.zeros_like(g)]


def _convolution(for_inputs: Any, for_kernel: Any, names: tuple[str, ...], native: Any, op: Any, g: Any) -> Any:
    """TensorFlow computes both gradients where the tape wants one, and fails on a default `data_format`."""
    skipped = private.skipped_inputs(op)
    inputs, kernel = op.inputs
    options = {name: op.get_attr(name) for name in ("strides", "padding", "dilations", "data_format", *names)}
    return [
        None if 0 in skipped else for_inputs(tf.shape(inputs), kernel, g, options),
        None if 1 in skipped else for_kernel(inputs, tf.shape(kernel), g, options),
    ]


def _raw(op: Any, *names: str) -> Callable[..., Any]:
    return lambda a, b, g, options: op(**dict(zip(names, (a, b), strict=True)), out_backprop=g, **options)


def _convolution_rule(for_inputs: Any, for_kernel: Any, *names: str) -> Any:
    inputs, kernel = _raw(for_inputs, "input_sizes", "filter"), _raw(for_kernel, "input", "filter_sizes")
    return functools.partial(_convolution, inputs, kernel, names)


def _bias(native: Any, op: Any, g: Any) -> Any:
    return [g, None] if 1 in private.skipped_inputs(op) else native(op, g)


def _batch_matmul(native: Any, op: Any, g: Any) -> Any:
    """As `_convolution`, for a dense layer on sequences."""
    if 1 in private.skipped_inputs(op) and not (op.get_attr("adj_x") or g.dtype.is_complex):
        weight = op.inputs[1]
        if weight.shape.rank == 2:
            return [tf.matmul(g, weight, transpose_b=not op.get_attr("adj_y")), None]
    return native(op, g)


def _einsum(native: Any, op: Any, g: Any) -> Any:
    """As `_convolution`, for an einsum layer."""
    if 1 in private.skipped_inputs(op) and tf.executing_eagerly() and not g.dtype.is_complex:
        x, weight = op.inputs
        equation = contraction_equation(tf.compat.as_str(op.get_attr("equation")), x.shape, weight.shape)
        if equation:
            left, right, output = equation.replace("->", ",").split(",")
            if set(left) <= set(right + output):
                return [tf.einsum(f"{output},{right}->{left}", g, weight), None]
    return native(op, g)


def _cross_entropy(native: Any, op: Any, g: Any, g_of_difference: Any) -> Any:
    """TensorFlow takes the kernel's second output, `softmax - labels`, as if every row of labels summed to one."""
    logits, labels = op.inputs
    softmax, g = tf.nn.softmax(logits), g[:, None]
    total = tf.reduce_sum(labels + tf.zeros_like(logits), -1, keepdims=True)
    for_logits, for_labels = g * (softmax * total - labels), -g * tf.nn.log_softmax(logits)
    if g_of_difference is not None and not private.is_filler(g_of_difference):
        for_logits += softmax * (g_of_difference - tf.reduce_sum(softmax * g_of_difference, -1, keepdims=True))
        for_labels -= g_of_difference
    return [_unbroadcast(for_logits, logits), _unbroadcast(for_labels, labels)]


def _unbroadcast(g: Any, x: Any) -> Any:
    if g.shape.is_fully_defined() and g.shape == x.shape:
        return g
    axes = tf.raw_ops.BroadcastGradientArgs(s0=tf.shape(x), s1=tf.shape(g))[0]
    return tf.reshape(tf.reduce_sum(g, axes), tf.shape(x))


def _batch_norm(native: Any, op: Any, g: Any, *others: Any) -> Any:
    """TensorFlow leaves out the statistics, both those that go in and those that come out."""
    x, scale, _, mean, variance = op.inputs
    g = tf.zeros_like(x) if g is None else g
    layout = op.get_attr("data_format")
    rank, first = len(layout), layout.startswith(b"NC")
    axes = [axis for axis in range(rank) if axis != (1 if first else rank - 1)]
    g_mean, g_variance = (None if h is None or private.is_filler(h) else h for h in others[:2])

    def spread(vector: Any) -> Any:
        return tf.reshape(vector, [-1, *[1] * (rank - 2)]) if first else vector

    if op.get_attr("is_training"):
        gradients, share = list(native(op, g, *others)), op.get_attr("exponential_avg_factor")
        gradients[3:] = [tf.zeros_like(mean), tf.zeros_like(variance)]
        if g_mean is not None or g_variance is not None:
            wide = tf.cast(x, scale.dtype)
            count = tf.cast(tf.size(x) // tf.size(scale), scale.dtype)
            slopes = 1 / count, 2 * (wide - tf.reduce_mean(wide, axes, keepdims=True)) / tf.maximum(count - 1, 1)
            for position, h, slope in zip((3, 4), (g_mean, g_variance), slopes, strict=True):
                if h is not None:
                    gradients[0] += tf.cast(share * spread(h) * slope, x.dtype)
                    gradients[position] = gradients[position] if share == 1 else (1 - share) * h
        return gradients
    if {3, 4}.issubset(private.skipped_inputs(op)):
        return native(op, g, *others)
    wide, inverse = tf.cast(g, scale.dtype), tf.math.rsqrt(variance + op.get_attr("epsilon"))
    for_offset = tf.reduce_sum(wide, axes)
    for_scale = tf.reduce_sum(wide * (tf.cast(x, scale.dtype) - spread(mean)), axes) * inverse
    return [
        tf.cast(wide * spread(scale * inverse), x.dtype),
        for_scale,
        for_offset,
        -for_offset * scale * inverse + (0 if g_mean is None else g_mean),
        -for_scale * scale * inverse**2 / 2 + (0 if g_variance is None else g_variance),
    ]


def _max_pool_again(native: Any, op: Any, g: Any) -> Any:
    """Where pooling keeps the size, the CPU kernel clears `g` to use it as its output, unless it is needed later."""
    gradients = list(native(op, g))
    pooled = gradients[2]
    if not tf.executing_eagerly() and pooled.shape.is_compatible_with(g.shape):
        still_needed = tf.reshape(tf.reshape(g, [-1])[: tf.size(pooled)], tf.shape(pooled))
        gradients[2] = tf.where(tf.math.is_nan(pooled), pooled + still_needed, pooled)
    return gradients


def _pad(native: Any, op: Any, g: Any) -> Any:
    """TensorFlow leaves out the value that is padded with."""
    for_x, *others = native(op, g)
    if 2 not in private.skipped_inputs(op):
        is_padding = tf.pad(tf.zeros_like(for_x), op.inputs[1], constant_values=1)
        others = [None, tf.reduce_sum(g * is_padding)]
    return [for_x, *others]


def _range(native: Any, op: Any, g: Any) -> Any:
    return [tf.reduce_sum(g), tf.zeros((), g.dtype), tf.reduce_sum(g * tf.cast(tf.range(tf.size(g)), g.dtype))]


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Round", "Rint", "Floor", "Ceil"), _flat),
    "Conv2D": _convolution_rule(tf.raw_ops.Conv2DBackpropInput, tf.raw_ops.Conv2DBackpropFilter, "explicit_paddings"),
    "Conv3D": _convolution_rule(tf.raw_ops.Conv3DBackpropInputV2, tf.raw_ops.Conv3DBackpropFilterV2),
    "DepthwiseConv2dNative": _convolution_rule(
        tf.raw_ops.DepthwiseConv2dNativeBackpropInput,
        tf.raw_ops.DepthwiseConv2dNativeBackpropFilter,
        "explicit_paddings",
    ),
    "BiasAdd": _bias,
    "BatchMatMulV2": _batch_matmul,
    "Einsum": _einsum,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm),
    **dict.fromkeys(("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"), _max_pool_again),
    "PadV2": _pad,
    "Range": _range,
    **dict.fromkeys(("ImageProjectiveTransformV2", "ImageProjectiveTransformV3"), images.warp),
    **{
        f"{name}Grad": functools.partial(images.resize_again, getattr(tf.raw_ops, name))
        for name in ("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor")
    },
    "ScaleAndTranslateGrad": images.scale_again,
    "CropAndResizeGradImage": images.crop_again,
    "ResizeArea": images.area,
    "HSVToRGB": images.hsv_to_rgb,
    "RGBToHSV": images.rgb_to_hsv,
}
# These rules read inputs that TensorFlow's own do not, and that a tape therefore drops.
NEED_INPUTS = frozenset(("SoftmaxCrossEntropyWithLogits", "ResizeBilinearGrad", "HSVToRGB"))
