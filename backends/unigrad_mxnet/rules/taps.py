"""How each use of a parameter becomes a tap for the factored path."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from unigrad.contract.taps import Contraction, Convolution, Direct, Lookup, Tap, Window
from unigrad_mxnet import namespace as xp
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules.batching import Site, run_batched
from unigrad_mxnet.rules.derivatives import as_matrices, row_indices
from unigrad_mxnet.rules.table import Table
from unigrad_mxnet.rules.windows import Geometry, channels_first
from unigrad_mxnet.runtime.operators import RESHAPES, cut, full_like, permutation, reshape
from unigrad_mxnet.runtime.tape import Node, Shape

# Makes a tap from a cotangent of shape (B, K, elements of one sample's output).
Finish = Callable[[Array], Tap]


class Origin(NamedTuple):
    """An array that is a reshape of a variable, or the transpose of a matrix that is."""

    position: int
    shape: Shape
    transposed: bool = False


# `(site, position of the operand that is a variable, its origin)`; `None` for the general path.
TAPS = Table[Callable[[Site, int, Origin], Finish | None]]()


def moved(node: Node, origin: Origin | None) -> Origin | None:
    """The origin of the node's output, if it only rearranges a variable."""
    if origin and node.op in ("transpose", "SwapAxis") and permutation(node) == [1, 0]:
        return origin._replace(transposed=not origin.transposed)
    if origin and node.op in RESHAPES and (not origin.transposed or node.outputs[0].shape == node.inputs[0].shape):
        return origin
    return None


def of_copies(origin: Origin, shape: Shape) -> Finish:
    """For an array of this shape of which each sample has a copy, whose gradient is the result."""
    return lambda g: _direct(xp.matrix_transpose(_split(g, shape)) if origin.transposed else g, origin)


def _split(g: Array, shape: Shape) -> Array:
    return reshape(g, (*g.shape[:2], *shape))


def _direct(g: Array, origin: Origin) -> Tap:
    return Direct(_split(g, origin.shape))


def _operand(site: Site, position: int, shape: Shape) -> Array:
    """For a tap, which has history only if it is made while recording."""
    array = site.view(position, (site.size, *shape))
    return array if mx.autograd.is_recording() else cut(array)


def _per_channel(g: Array, shape: Shape, axis: int, origin: Origin) -> Tap:
    """The gradient of a bias along this axis of an output of this shape."""
    g = _split(g, (math.prod(shape[:axis]), shape[axis], -1))
    return _direct(xp.sum(xp.sum(g, axis=4), axis=2), origin)


def _contraction(site: Site, other: int, a: Shape, out: Shape, equation: str, origin: Origin) -> Finish:
    if origin.transposed:
        equation = equation[:3] + equation[4] + equation[3] + equation[5:]
    return lambda g: Contraction(_operand(site, other, a), _split(g, out), equation)


@TAPS.register("FullyConnected")
def _dense(site: Site, operand: int, origin: Origin) -> Finish | None:
    outputs, inputs = site.shape(1)
    rows = site.node.outputs[0].size // outputs
    if operand == 1:
        return _contraction(site, 0, (rows, inputs), (rows, outputs), "ti,oi->to", origin)
    return functools.partial(_per_channel, shape=(rows, outputs), axis=1, origin=origin) if operand else None


@TAPS.register("dot")
def _product(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, shapes = site.node, as_matrices(site.node)
    if origin.transposed and shapes[operand] != site.shape(operand):
        return None
    labels = ["ki" if node.get("transpose_a", False) else "ik", "jk" if node.get("transpose_b", False) else "kj"]
    sizes = dict(zip("".join(labels), (*shapes[0], *shapes[1]), strict=True))
    other, equation = 1 - operand, f"{labels[1 - operand]},{labels[operand]}->ij"
    return _contraction(site, other, shapes[other], (sizes["i"], sizes["j"]), equation, origin)


@TAPS.register("Convolution")
def _convolution(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, out = site.node, site.node.outputs[0].shape
    if not channels_first(node) or operand == 0:
        return None
    if operand == 2:
        return functools.partial(_per_channel, shape=out, axis=1, origin=origin)
    kernel, stride, dilation, pad = Geometry.of(node)
    geometry = Window(kernel, stride, dilation, tuple((p, p) for p in pad), node.get("num_group", 1), False)
    return lambda g: Convolution(_operand(site, 0, site.shape(0)), _split(g, out), geometry)


@TAPS.register("Embedding", "take")
def _lookup(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, table = site.node, int(site.node.op == "Embedding")
    if operand != table or origin.transposed or site.shape(table) != origin.shape or node.get("axis", 0):
        return None
    count, (size, *row) = node.inputs[1 - table].size, origin.shape
    return lambda g: Lookup(row_indices(node, _operand(site, 1 - table, (count,)), size), _split(g, (count, *row)))


@TAPS.register("LayerNorm", "BatchNorm", "InstanceNorm", "GroupNorm")
def _normalisation(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, shape = site.node, site.shape(0)
    axis = node.get("axis", -1 if node.op == "LayerNorm" else 1) % len(shape)
    if operand not in (1, 2) or (operand == 1 and node.op == "BatchNorm" and node.get("fix_gamma", True)):
        return None
    scale = node.inputs[1]
    if node.op == "GroupNorm":  # It has one scale for each group.
        shape = (shape[0], scale.size, math.prod(shape[1:]) // scale.size)

    def finish(g: Array) -> Tap:
        if operand == 1:
            plain = [node.inputs[0], full_like(scale, 1), full_like(scale, 0), *node.inputs[3:]]
            bare = Node(node.op, plain, node.attrs, node.outputs, mx.autograd.is_recording())
            batched = [_operand(site, 0, site.shape(0)), *[None] * (len(plain) - 1)]
            g = g * reshape(run_batched(Site(bare, batched, site.size))[0], (site.size, 1, -1))
        return _per_channel(xp.astype(g, scale.dtype), shape, axis, origin)

    return finish
