"""The sliding windows of convolution and pooling. MXNet's `im2col` and `col2im` take two axes only."""

import math
from typing import NamedTuple

from unigrad_mxnet import namespace as xp
from unigrad_mxnet.private import Array
from unigrad_mxnet.runtime.operators import op, reshape
from unigrad_mxnet.runtime.tape import Node, Shape


class Geometry(NamedTuple):
    kernel: Shape
    stride: Shape
    dilate: Shape
    pad: Shape

    @staticmethod
    def of(node: Node) -> "Geometry":
        kernel = sizes(node.get("kernel"))
        defaults = {"stride": 1, "dilate": 1, "pad": 0}
        return Geometry(kernel, *(sizes(node.get(k) or (v,) * len(kernel)) for k, v in defaults.items()))

    def positions(self, space: Shape) -> list[int]:
        return [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, d, p in zip(space, *self, strict=True)]

    def split(self) -> tuple["Geometry", "Geometry"]:
        """The first axis, beside one along which nothing slides, and the other axes."""
        first = ((values[0], still) for values, still in zip(self, (1, 1, 1, 0), strict=True))
        return Geometry(*first), Geometry(*(values[1:] for values in self))


def sizes(value: int | Shape) -> Shape:
    return (value,) if isinstance(value, int) else tuple(map(int, value))


def channels_first(node: Node) -> bool:
    return (node.get("layout") or "NC").startswith("NC")


def unfold(images: Array, geometry: Geometry) -> Array:
    """`(N, C, *space) -> (N, C * kernel, positions)`"""
    count, channels, depth, *plane = images.shape
    if len(plane) == 1:
        return op("im2col", images, **geometry._asdict())
    first, rest = geometry.split()
    columns = unfold(reshape(images, (count, channels, depth, -1)), first)
    if not plane:
        return columns
    rows, kernel = columns.shape[1], math.prod(rest.kernel)
    columns = unfold(reshape(columns, (count, -1, *plane)), rest)
    columns = reshape(columns, (count * rows, -1, kernel, columns.shape[2]))
    return reshape(xp.permute_dims(columns, (0, 2, 1, 3)), (count, rows * kernel, -1))


def fold(columns: Array, space: Shape, geometry: Geometry) -> Array:
    """The transpose of `unfold`."""
    count, (depth, *plane) = columns.shape[0], space
    if len(plane) == 1:
        return op("col2im", columns, output_size=space, **geometry._asdict())
    first, rest = geometry.split()
    if plane:
        steps, *others = geometry.positions(space)
        places = math.prod(others)
        columns = xp.permute_dims(reshape(columns, (-1, math.prod(rest.kernel), steps, places)), (0, 2, 1, 3))
        planes = fold(reshape(columns, (count, -1, places)), tuple(plane), rest)
        columns = reshape(planes, (count, -1, steps * math.prod(plane)))
    return reshape(fold(columns, (depth, math.prod(plane)), first), (count, -1, *space))
