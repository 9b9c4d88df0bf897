"""The operations that are tapped. Each rule runs one on the whole batch, or returns `None` for the general path."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from unigrad.contract.taps import Contraction, Convolution, Direct, Lookup, Tap, View, Window, matmul_equation

if TYPE_CHECKING:
    from unigrad_torch.tap import Tapping


def _contraction(equation: str, a: Any, view: View) -> Callable[[Any, Any], Tap] | None:
    explicit = view.equation(equation, a.shape)
    if explicit is None or a.is_complex() or a.layout != torch.strided:
        return None
    return lambda a, g: Contraction(a, g, explicit)


def _summed(g: Any, axes: range) -> Any:
    """`g` over `axes`. One with no work to do is copied, as another tap has it too."""
    return g.sum(tuple(axes)) if axes else g.clone()


def _fusable(mode: Tapping, bias: Any, features: int) -> bool:
    return bias is None or (not mode.is_batched(bias) and bias.shape == (features,))


def linear(mode: Tapping, func: Any, input: Any, weight: Any, bias: Any = None) -> Any:
    view = mode.view(weight)
    if mode.view(input) or mode.is_batched(weight) or weight.ndim != 2:
        return None
    make = view and _contraction("...i,oi->...o", input, view)
    if view and not make:
        return None
    if not _fusable(mode, bias, len(weight)):
        product = linear(mode, func, input, weight) if view else None
        return None if product is None else mode.again(torch.add, product, bias)
    a = mode.whole(input)
    output = F.linear(a, mode.shared(weight), mode.shared(bias))
    return mode.record(
        output, a, [(view, make), (mode.view(bias), lambda a, g: Direct(_summed(g, range(2, g.ndim - 1))))]
    )


def addmm(mode: Tapping, func: Any, input: Any, mat1: Any, mat2: Any, **scales: Any) -> Any:
    if scales or not mode.view(mat2):
        return None
    return linear(mode, func, mat1, mode.again(torch.t, mat2), input)


def matmul(mode: Tapping, func: Any, input: Any, other: Any, **unknown: Any) -> Any:
    if unknown or not torch.is_tensor(input) or not torch.is_tensor(other):
        return None
    if func is torch.Tensor.__rmatmul__:
        input, other = other, input
    if mode.view(other) and other.ndim == 2:
        return linear(mode, func, input, mode.again(torch.t, other))
    return einsum(mode, func, matmul_equation(input.ndim, other.ndim), input, other)


def einsum(mode: Tapping, func: Any, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if (
        not isinstance(equation, str)
        or len(operands) != 2
        or bool(mode.view(operands[0])) == bool(mode.view(operands[1]))
    ):
        return None
    given, arrow, output = equation.replace(" ", "").partition("->")
    order = slice(None, None, -1 if mode.view(operands[0]) else 1)
    (a, weight), equation = operands[order], ",".join(given.split(",")[order]) + arrow + output
    view = mode.view(weight)
    make = view and _contraction(equation, a, view)
    if not make:
        return None
    result = torch.einsum(equation, a, mode.shared(weight))
    return mode.record(mode.whole(result), mode.whole(a), [(view, make)])


def convolution(
    mode: Tapping, func: Any, input: Any, weight: Any, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Any:  # fmt: skip
    view, space = mode.view(weight), weight.ndim - 2
    if (
        mode.view(input)
        or mode.is_batched(weight)
        or (view and not view.in_order)
        or not _fusable(mode, bias, len(weight))
    ):
        return None

    def each(value: Any) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, tuple | list) else (value,)
        return values * (space // len(values))

    kernel = tuple(weight.shape[2:])
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(each(dilation), kernel, strict=True)]
        zeros = tuple((total // 2, total - total // 2) for total in totals)
    else:
        zeros = tuple((size, size) for size in each(0 if padding == "valid" else padding))
    window = Window(kernel, each(stride), each(dilation), zeros, groups, channels_last=False)
    images = mode.whole(input).reshape(-1, *input.shape[-space - 1 :])
    output = func(mode.layout.images(images), mode.shared(weight), mode.shared(bias), stride, padding, dilation, groups)
    shape = (mode.size, len(images) // mode.size)

    def by_image(g: Any) -> Any:
        return g.reshape(*g.shape[:2], shape[1], *output.shape[1:])

    uses = [
        (view, lambda a, g: Convolution(a.reshape(*shape, *a.shape[1:]), by_image(g), window)),
        (mode.view(bias), lambda a, g: Direct(by_image(g).sum((2, *range(4, 4 + space))))),
    ]
    return mode.record(output, images, uses, (mode.size, *input.shape[: -space - 1], *output.shape[1:]))


def embedding(
    mode: Tapping, func: Any, input: Any, weight: Any, padding_idx: int | None = None, max_norm: float | None = None,
    norm_type: float = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    view = mode.view(weight)
    if not (view and view.as_stored) or max_norm is not None or scale_grad_by_freq:
        return None
    padding = None if padding_idx is None else padding_idx % len(weight)

    def make(indices: Any, g: Any) -> Tap:
        return Lookup(indices, g if padding is None else g * (indices != padding).unsqueeze(1).unsqueeze(-1))

    indices = mode.whole(input)
    return mode.record(F.embedding(indices, mode.shared(weight)), indices, [(view, make)])


def index(mode: Tapping, func: Any, weight: Any, indices: Any) -> Any:
    view = mode.view(weight)
    if not (view and view.as_stored and torch.is_tensor(indices) and indices.dtype in (torch.int32, torch.int64)):
        return None
    indices, size = mode.whole(indices), len(weight)
    return mode.record(mode.shared(weight)[indices], indices, [(view, lambda a, g: Lookup(a % size, g))])


RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    torch.addmm: addmm,
    torch.einsum: einsum,
    F.embedding: embedding,
    torch.Tensor.__getitem__: index,
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], convolution),
    **dict.fromkeys([torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.mm], matmul),
    **dict.fromkeys([torch.Tensor.__matmul__, torch.Tensor.__rmatmul__], matmul),
}
