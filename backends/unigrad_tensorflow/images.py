"""Gradient functions for image operations, in the form of those in `repairs.py`."""

from typing import Any

import tensorflow as tf


def warp(native: Any, op: Any, g: Any) -> Any:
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


def resize_again(resize: Any, native: Any, op: Any, g: Any) -> Any:
    """A resize is linear, so the gradient of its gradient is the resize itself."""
    pulled = op.inputs[0]
    options = {name: op.get_attr(name) for name in ("align_corners", "half_pixel_centers")}
    return [tf.cast(resize(images=g, size=_size(pulled), **options), pulled.dtype), None]


def scale_again(native: Any, op: Any, g: Any) -> Any:
    """Likewise for the operation behind antialiasing and the Lanczos, Gaussian and Mitchell kernels."""
    pulled, _, scale, translation = op.inputs
    options = {name: op.get_attr(name) for name in ("kernel_type", "antialias")}
    pushed = tf.raw_ops.ScaleAndTranslate(images=g, size=_size(pulled), scale=scale, translation=translation, **options)
    return [tf.ensure_shape(pushed, pulled.shape), None, None, None]


def crop_again(native: Any, op: Any, g: Any) -> Any:
    """Likewise for `crop_and_resize`."""
    pulled, boxes, sources, _ = op.inputs
    options = {"crop_size": _size(pulled), "method": op.get_attr("method")}
    return [tf.raw_ops.CropAndResize(image=g, boxes=boxes, box_ind=sources, **options), None, None, None]


def area(native: Any, op: Any, g: Any) -> Any:
    """It averages along each axis in turn, with weights that a resized identity matrix shows."""
    images = op.inputs[0]

    def weights(old: Any, new: Any) -> Any:
        identity = tf.eye(old)[None, :, None]
        return tf.raw_ops.ResizeArea(images=identity, size=[new, 1], align_corners=op.get_attr("align_corners"))[
            0, :, 0
        ]

    rows, columns = map(weights, _size(images), _size(g))
    return [tf.cast(tf.einsum("nywc,yh->nhwc", tf.einsum("nyxc,xw->nywc", g, columns), rows), images.dtype), None]


def _size(images: Any) -> list[Any]:
    return [images.shape[axis] or tf.shape(images)[axis] for axis in (1, 2)]


def hsv_to_rgb(native: Any, op: Any, g: Any) -> Any:
    """A channel is `value * (1 - saturation * (1 - share))`, and its share a trapezium over the hue."""
    hue, saturation, value = tf.split(op.inputs[0], 3, -1)
    centre, side, height = (tf.constant(row, g.dtype) for row in ([3, 2, 4], [1, -1, -1], [-1, 2, 2]))
    ramp = side * tf.abs(6 * hue - centre) + height
    lack = 1 - tf.clip_by_value(ramp, 0, 1)
    slope = 6 * side * tf.sign(6 * hue - centre) * tf.cast((ramp > 0) & (ramp < 1), g.dtype)
    partials = (value * saturation * slope, -value * lack, 1 - saturation * lack)
    return [tf.stack([tf.reduce_sum(g * partial, -1) for partial in partials], -1)]


def rgb_to_hsv(native: Any, op: Any, g: Any) -> Any:
    """TensorFlow adds 1e-10 to each squared denominator, and gives a channel that is 0 no gradient."""
    rgb, (for_hue, for_saturation, for_value) = op.inputs[0], tf.split(g, 3, -1)
    top, bottom = (tf.one_hot(pick(rgb, -1), 3, dtype=g.dtype) for pick in (tf.argmax, tf.argmin))
    # The chroma, the value, and the difference that places the hue in its sector, are each a signed sum of channels.
    across, spread = tf.roll(top, 1, -1) - tf.roll(top, 2, -1), top - bottom
    difference, chroma, value = (tf.reduce_sum(rgb * signs, -1, keepdims=True) for signs in (across, spread, top))
    over = tf.math.divide_no_nan
    hue = over(across - over(difference, chroma) * spread, 6 * chroma)
    saturation = over(spread - over(chroma, value) * top, tf.nn.relu(value))
    return [for_hue * hue + for_saturation * saturation + for_value * top]
