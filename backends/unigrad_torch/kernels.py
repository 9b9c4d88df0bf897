"""The array routines of the factored path."""

import math
from typing import Any

import torch

from unigrad import host
from unigrad.contract.taps import Convolution, Window
from unigrad_torch import private
from unigrad_torch.compiling import is_concrete
from unigrad_torch.namespace import DTYPE_NAMES

_PATCH_BYTES = 1 << 22
_NORM_BLOCK = 1 << 13


def _huge(shape: tuple[int, ...], *operands: Any) -> Any:
    """Memory for a huge result that nothing records, or `None`."""
    like = operands[0]
    dtype = DTYPE_NAMES[like.dtype]
    if not (host.is_huge(shape, dtype) and like.is_cpu):
        return None
    if not is_concrete(like) or any(operand.requires_grad for operand in operands):
        return None
    return torch.from_numpy(host.buffer(shape, dtype))


def outer_product(rows: Any, columns: Any) -> Any:
    out = _huge((len(rows), rows.shape[2], columns.shape[2]), rows, columns)
    multiply = torch.mul if rows.shape[1] == 1 else torch.bmm
    with private.without_autocast():
        return multiply(rows.mT, columns, out=out)


def scatter_rows(indices: Any, rows: Any, size: int) -> Any:
    count, _, width = rows.shape
    places = (indices + torch.arange(0, count * size, size, device=rows.device).unsqueeze(1)).flatten()
    out = _huge((count * size, width), rows)
    out = rows.new_zeros(count * size, width) if out is None else out.zero_()
    return out.index_add_(0, places, rows.reshape(-1, width)).view(count, size, width)


def patches(images: Any, window: Window) -> Any:
    space = len(window.kernel)
    images = images.movedim(-1, 1) if window.channels_last else images.contiguous()
    if any(map(any, window.padding)):
        images = torch.nn.functional.pad(images, [size for pair in reversed(window.padding) for size in pair])
    for axis, (size, stride, dilation) in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True)):
        images = images.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    positions, kernel = range(2, 2 + space), range(2 + space, 2 + 2 * space)
    count = math.prod(images.shape[2 : 2 + space])
    if window.channels_last:
        return images.permute(0, *positions, *kernel, 1).reshape(len(images), count, -1)
    return images.permute(0, 1, *kernel, *positions).reshape(len(images), -1, count)


def kernel_gradients(tap: Convolution) -> Any:
    """A few samples at a time, so that their patches stay in the CPU's cache."""
    if not tap.a.is_cpu or tap.a.shape[1] > 1 or tap.window.channels_last:
        return None
    groups, a, g = tap.window.groups, tap.a[:, 0], tap.g[:, 0, 0].flatten(2)
    step = max(1, _PATCH_BYTES // (a.shape[1] * math.prod(tap.window.kernel) * g.shape[2] * a.itemsize))
    pieces = []
    for own_a, own_g in zip(a.split(step), g.split(step), strict=True):
        count = len(own_a) * groups
        columns = patches(own_a, tap.window).reshape(count, -1, g.shape[2])
        with private.without_autocast():
            pieces.append(torch.bmm(own_g.reshape(count, -1, g.shape[2]), columns.mT))
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def squared_norms(matrix: Any) -> Any:
    if matrix.requires_grad:  # The norm's own derivative at zero is not that of its square.
        return (matrix * matrix.conj()).real.sum(1)
    width = matrix.shape[1]
    if width <= _NORM_BLOCK or not matrix.is_cpu:
        return torch.linalg.vector_norm(matrix, dim=1).square()
    # On a CPU the kernel adds term by term, and loses a percent on a row of millions.
    whole = width - width % _NORM_BLOCK
    total = torch.linalg.vector_norm(matrix[:, :whole].unflatten(1, (-1, _NORM_BLOCK)), dim=2).square().sum(1)
    return total if whole == width else total + squared_norms(matrix[:, whole:])
