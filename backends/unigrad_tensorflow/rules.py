"""Finds in a graph the linear operations that a weight enters, and turns each into a tap."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from unigrad.contract.taps import (
    Contraction,
    Convolution,
    Direct,
    Lookup,
    Tap,
    Window,
    contraction_equation,
    matmul_equation,
)

SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "VariableShape", "StopGradient", "ZerosLike", "OnesLike")


class Use(NamedTuple):
    output: Any  # The tensor whose cotangent is `g`.
    operand: Any | None  # `a`
    make: Callable[[Any, Any], Tap]  # From the stacked `a` and `g`.
    stored_shape: Any = None  # If `output` is a variable's handle.

    @property
    def shape(self) -> Any:
        return self.output.shape if self.stored_shape is None else self.stored_shape


def direct(source: Any, shape: Any = None) -> Use:
    return Use(source, None, lambda a, g: Direct(g), shape)


class MergedView(NamedTuple):
    """A tensor whose axis `i` merges the axes `groups[i]` of the weight reshaped to `base`."""

    base: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(shape: Any) -> MergedView:
        return MergedView(tuple(shape), tuple((axis,) for axis in range(len(shape))))

    def in_order(self) -> bool:
        axes = [axis for group in self.groups for axis in group if self.base[axis] != 1]
        return axes == sorted(axes)

    def reshaped(self, shape: Any) -> MergedView | None:
        if self.in_order():
            return MergedView.of(shape)
        axes = [axis for group in self.groups for axis in group if self.base[axis] != 1]
        groups = []
        for size in shape:
            group: list[int] = []
            while math.prod(self.base[axis] for axis in group) < size:
                group.append(axes.pop(0))
            if not group or math.prod(self.base[axis] for axis in group) != size:
                return None
            groups.append(tuple(group))
        return MergedView(self.base, tuple(groups))


class Finder:
    """Looks at the operations of one pass."""

    def __init__(self, operations: list[Any]) -> None:
        self._consumers: dict[int, list[tuple[Any, int]]] = {}
        for op in operations:
            for position, tensor in enumerate(op.inputs):
                if op.type not in SHAPE_ONLY:
                    self._consumers.setdefault(id(tensor), []).append((op, position))

    def of_variable(self, handle: Any) -> list[Use] | None:
        """`None` if the variable itself goes where the walk cannot follow, as into a loop or a function."""
        uses = []
        for op, _ in self._consumers.get(id(handle), ()):
            if op.type == "ReadVariableOp":
                found = self.of_tensor(op.outputs[0])
                uses += [direct(op.outputs[0])] if found is None else found
            elif op.type == "ResourceGather" and op.get_attr("batch_dims") == 0:
                uses.append(Use(op.outputs[0], op.inputs[1], Lookup))
            else:
                return None
        return uses

    def of_tensor(self, weight: Any) -> list[Use] | None:
        """`None` unless a rule covers every use."""
        return self._follow(weight, MergedView.of(weight.shape), tuple(weight.shape))

    def _follow(self, tensor: Any, view: MergedView, shape: tuple[int, ...]) -> list[Use] | None:
        if hasattr(tensor, "unigrad_use"):
            return [tensor.unigrad_use] if view.in_order() else None
        uses = []
        for op, position in self._consumers.get(id(tensor), ()):
            if len(op.outputs) != 1 or not all(t.shape.is_fully_defined() for t in (*op.inputs, *op.outputs)):
                return None
            next_view = _viewed(op, view) if position == 0 else None
            if next_view is not None:
                found = self._follow(op.outputs[0], next_view, shape)
            else:
                use = _linear(op, position, view, shape)
                found = None if use is None else [use]
            if found is None:
                return None
            uses += found
        return uses


def _viewed(op: Any, view: MergedView) -> MergedView | None:
    if op.type == "Identity" or (op.type == "Cast" and op.outputs[0].dtype.is_floating):
        return view
    if op.type in ("Reshape", "ExpandDims", "Squeeze"):
        return view.reshaped(op.outputs[0].shape)
    if op.type == "Transpose" and (order := tf.get_static_value(op.inputs[1])) is not None:
        return MergedView(view.base, tuple(view.groups[axis] for axis in order))
    return None


def _linear(op: Any, position: int, view: MergedView, shape: tuple[int, ...]) -> Use | None:
    if op.type in ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"):
        return _contraction(op, position, view, _matmul_equation(op))
    if op.type == "Einsum" and len(op.inputs) == 2:
        return _contraction(op, position, view, op.get_attr("equation").decode())
    if op.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative") and position == 1 and view.in_order():
        return _convolution(op)
    if op.type == "GatherV2" and position == 0 and view.in_order() and tuple(op.inputs[0].shape) == shape:
        along_rows = tf.get_static_value(op.inputs[2]) == 0 and op.get_attr("batch_dims") == 0
        return Use(op.outputs[0], op.inputs[1], Lookup) if along_rows else None
    return None


def _matmul_equation(op: Any) -> str:
    flags = ("transpose_a", "transpose_b") if op.type == "MatMul" else ("adj_x", "adj_y")
    return matmul_equation(op.inputs[0].shape.rank, op.inputs[1].shape.rank, list(map(op.get_attr, flags)))


def _contraction(op: Any, position: int, view: MergedView, equation: str) -> Use | None:
    operand, operands, output = op.inputs[1 - position], *equation.split("->")
    labels = operands.split(",")
    explicit = contraction_equation(
        f"{labels[1 - position]},{labels[position]}->{output}", operand.shape, op.inputs[position].shape
    )
    if explicit is None:
        return None
    left, right, output = explicit.replace("->", ",").split(",")
    # Each axis of the weight gets a label, and the axes of `a` and `g` that merge several are split to match.
    spare = iter(label for label in string.ascii_letters if label not in explicit)
    stored = {axis: next(spare) for axis in sorted(axis for group in view.groups for axis in group)}
    groups = dict(zip(right, view.groups, strict=True))

    def split(labels: str, shape: Any) -> tuple[str, list[int]]:
        axes: list[tuple[str, int]] = []
        for label, size in zip(labels, shape, strict=True):
            axes += [(stored[a], view.base[a]) for a in groups[label]] if label in groups else [(label, size)]
        return "".join(label for label, _ in axes), [size for _, size in axes]

    (left, a_shape), (output, g_shape) = split(left, operand.shape), split(output, op.outputs[0].shape)
    equation = f"{left},{''.join(stored.values())}->{output}"
    return Use(op.outputs[0], operand, lambda a, g: Contraction(_as(a, 1, a_shape), _as(g, 2, g_shape), equation))


def _as(array: Any, leading: int, shape: list[int]) -> Any:
    return array if array.shape[leading:] == shape else tf.reshape(array, [-1, *array.shape[1:leading], *shape])


def _convolution(op: Any) -> Use | None:
    images, kernel = op.inputs
    if not op.get_attr("data_format").endswith(b"C"):
        return None
    size = tuple(kernel.shape[:-2])
    stride, dilation = (tuple(op.get_attr(name)[1:-1]) for name in ("strides", "dilations"))
    depthwise = op.type == "DepthwiseConv2dNative"
    if depthwise and set(dilation) != {1}:  # Some of its kernels ignore the attribute.
        return None
    padding = None
    if op.get_attr("padding") == b"EXPLICIT":
        widths = op.get_attr("explicit_paddings")[2:-2]
        padding = tuple(zip(widths[::2], widths[1::2], strict=True))
    groups = images.shape[-1] // (1 if depthwise else kernel.shape[-2])
    return convolution(images, op.outputs[0], size, stride, dilation, groups, padding)


def convolution(
    images: Any, output: Any, size: Any, stride: Any, dilation: Any, groups: int, padding: Any = None
) -> Use:
    """The default padding is what the shapes imply, with an odd zero at the end, as for "SAME"."""
    axes = zip(images.shape[1:-1], output.shape[1:-1], size, stride, dilation, strict=True)
    totals = [max((out - 1) * s + (k - 1) * d + 1 - length, 0) for length, out, k, s, d in axes]
    padding = padding or tuple((total // 2, total - total // 2) for total in totals)
    window = Window(tuple(size), stride, dilation, padding, groups, channels_last=True)
    return Use(output, images, lambda a, g: Convolution(a, g, window))


def declare(weight: Any, use: Use) -> None:
    """Tells the walk that all that happens to this tensor amounts to `use`."""
    weight.unigrad_use = use
