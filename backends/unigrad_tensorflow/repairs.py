"""Gradient functions that replace TensorFlow's during unigrad's own backward passes, and nowhere else."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from unigrad.contract.taps import contraction_equation
from unigrad_tensorflow import private

_thread = threading.local()


def gradient(native: Any, outputs: list[Any], sources: list[Any], cotangents: list[Any]) -> list[Any]:
    """`tape.gradient` or `tf.gradients` under these rules, with dense results."""
    before, _thread.pulling = getattr(_thread, "pulling", False), True
    try:
        gradients = native(outputs, sources, cotangents)
    finally:
        _thread.pulling = before
    return [tf.convert_to_tensor(g) if isinstance(g, tf.IndexedSlices) else g for g in gradients]


def _flat(native: Any, op: Any, g: Any) -> Any:
    """TensorFlow gives `None`, as for a cut, where the derivative is a true zero."""
    return [tf.zeros_like(g)]


def _convolution(for_images: Any, for_kernel: Any, names: tuple[str, ...], native: Any, op: Any, g: Any) -> Any:
    """TensorFlow computes both gradients where the tape wants one, and fails on a default `data_format`."""
    skipped = private.skipped_inputs(op)
    images, kernel = op.inputs
    options = {name: op.get_attr(name) for name in ("strides", "padding", "dilations", "data_format", *names)}
    return [
        None if 0 in skipped else for_images(tf.shape(images), kernel, g, options),
        None if 1 in skipped else for_kernel(images, tf.shape(kernel), g, options),
    ]


def _raw(op: Any, *names: str) -> Callable[..., Any]:
    return lambda a, b, g, options: op(**dict(zip(names, (a, b), strict=True)), out_backprop=g, **options)


def _convolution_rule(for_images: Any, for_kernel: Any, *names: str) -> Any:
    images, kernel = _raw(for_images, "input_sizes", "filter"), _raw(for_kernel, "input", "filter_sizes")
    return functools.partial(_convolution, images, kernel, names)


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


def _warp(native: Any, op: Any, g: Any) -> Any:
    """TensorFlow warps the cotangent back, which is only near the gradient. This adds it where it was read."""
    images, transforms = op.inputs[:2]
    count, height, width, channels = tf.unstack(tf.shape(images))
    # Warping an image of coordinates shows where each output pixel read, and how much of that was not filling.
    ys, xs = tf.meshgrid(tf.range(height), tf.range(width), indexing="ij")
    grid = tf.cast(tf.stack([ys, xs, tf.ones_like(ys)], -1), tf.float32)
    warped = tf.raw_ops.ImageProjectiveTransformV3(
        images=tf.broadcast_to(grid, (count, height, width, 3)),
        transforms=transforms,
        output_shape=tf.shape(g)[1:3],
        fill_value=0.0,
        interpolation=op.get_attr("interpolation"),
        fill_mode=op.get_attr("fill_mode"),
    )
    y, x, share = tf.unstack(warped, 3, -1)
    first_row, total = height * tf.range(count)[:, None, None], 0
    for row, row_weight in _neighbours(tf.math.divide_no_nan(y, share), height):
        for column, column_weight in _neighbours(tf.math.divide_no_nan(x, share), width):
            weight = tf.cast(share * row_weight * column_weight, g.dtype)[..., None]
            total += tf.math.unsorted_segment_sum(
                g * weight, (first_row + row) * width + column, count * height * width
            )
    gradient = tf.ensure_shape(tf.reshape(total, (count, height, width, channels)), images.shape)
    return [gradient] + [None] * (len(op.inputs) - 1)


def _neighbours(place: Any, size: Any) -> list[tuple[Any, Any]]:
    """The two indices that linear interpolation reads, each with its weight."""
    below = tf.floor(place)
    pairs = ((below, 1 - (place - below)), (below + 1, place - below))
    return [(tf.clip_by_value(tf.cast(index, tf.int32), 0, size - 1), weight) for index, weight in pairs]


def _during_pulls(rule: Any, native: Any) -> Any:
    def gradient_function(op: Any, *cotangents: Any) -> Any:
        if getattr(_thread, "pulling", False):
            return rule(native, op, *cotangents)
        return [None] * len(op.inputs) if native is None else native(op, *cotangents)

    return gradient_function


@functools.cache
def install() -> None:
    raw = tf.raw_ops
    rules = {
        **dict.fromkeys(("Round", "Rint", "Floor", "Ceil"), _flat),
        "Conv2D": _convolution_rule(raw.Conv2DBackpropInput, raw.Conv2DBackpropFilter, "explicit_paddings"),
        "Conv3D": _convolution_rule(raw.Conv3DBackpropInputV2, raw.Conv3DBackpropFilterV2),
        "DepthwiseConv2dNative": _convolution_rule(
            raw.DepthwiseConv2dNativeBackpropInput,
            raw.DepthwiseConv2dNativeBackpropFilter,
            "explicit_paddings",
        ),
        **dict.fromkeys(("ImageProjectiveTransformV2", "ImageProjectiveTransformV3"), _warp),
        "BiasAdd": _bias,
        "BatchMatMulV2": _batch_matmul,
        "Einsum": _einsum,
    }
    for op_type, rule in rules.items():
        private.wrap_gradient(op_type, functools.partial(_during_pulls, rule))
