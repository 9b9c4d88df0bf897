"""Finds each use of a parameter in a one-sample trace, and gets its per-sample cotangent in one backward pass."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from unigrad.contract.backend import Arrays, OneSample, Watch
from unigrad.contract.taps import Contraction, Convolution, Direct, Lookup, Tap, Window
from unigrad_mxnet import namespace as xp
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.rules.batching import Site
from unigrad_mxnet.rules.derivatives import as_matrices, row_indices
from unigrad_mxnet.rules.lowering import LOWERINGS
from unigrad_mxnet.rules.windows import Geometry, channels_first
from unigrad_mxnet.runtime.operators import RESHAPES, cut, full_like, permutation, reshape
from unigrad_mxnet.runtime.session import current, recording
from unigrad_mxnet.runtime.tape import Node, Shape
from unigrad_mxnet.transforms.autograd import record
from unigrad_mxnet.transforms.vectorise import Replay, run

# Makes a tap from a cotangent of shape (B, K, elements of one sample's output).
Finish = Callable[[Array], Tap]


class Origin(NamedTuple):
    """An array that is a reshape of a variable, or the transpose of a matrix that is."""

    position: int
    shape: Shape
    transposed: bool = False


def tap(
    fn: OneSample, batch: Arrays, variables: Arrays, rules: bool, graph: bool, afford: Callable[[int], None]
) -> tuple[list[list[Tap]], Array, Arrays]:
    def flat(sample: Arrays) -> Arrays:
        objective, aux = fn(sample, variables)
        return [objective, *aux]

    with recording(True):
        # No rule taps their weights as they are; a fused RNN, for one, hides them in a single vector.
        replay = Replay(flat, batch, {name: LOWERINGS[name] for name in ("RNN", "Deconvolution")})
    tapper = _Tapper(replay, current(variables), rules, afford)
    pullback = record(tapper.forward, [], [], graph)
    (objectives,), size, count = pullback.outputs, replay.size, replay.outputs[0].size
    taps: list[list[Tap]] = [[] for _ in variables]
    with recording(graph):
        identity = xp.eye(count, dtype=objectives.dtype, device=objectives.ctx) if count > 1 else None
        seeds = (
            [full_like(objectives, 1)]
            if identity is None
            else [xp.broadcast_to(row, (size, count)) for row in identity]
        )
        pulled = [pullback.pull([reshape(seed, objectives.shape)]) for seed in seeds]
        for uses, *gs in zip(tapper.uses, *pulled, strict=True):
            if gs[0] is not None:
                g = reshape(
                    gs[0] if count == 1 else xp.concat([reshape(g, (size, -1)) for g in gs], axis=1), (size, count, -1)
                )
                for position, finish in uses:
                    taps[position].append(finish(g))
    keep = (lambda array: array) if graph else cut
    return taps, keep(objectives), list(map(keep, pullback.aux))


class _Tapper:
    def __init__(self, replay: Replay, variables: Arrays, rules: bool, afford: Callable[[int], None]) -> None:
        self.replay, self.rules, self.afford = replay, rules, afford
        self.origins = {id(v): Origin(position, v.shape) for position, v in enumerate(variables)}
        self.uses: list[list[tuple[int, Finish]]] = []  # For each watched array.
        self.copies: dict[int, Array] = {}

    def forward(self, primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
        replay, self.watch = self.replay, watch
        for node in replay.nodes:
            origins = [self.origins.get(id(x)) for x in node.inputs]
            if not node.recorded or not any(origins):
                replay.step(node)
            elif origin := _moved(node, origins[0]):
                self.origins[id(node.outputs[0])] = origin
            else:
                self._use(replay.site(node), origins)
        objective, *aux = replay.outputs
        if id(objective) in self.origins:
            replay.batched[id(objective)] = self._copies_of(objective)
        return [replay.stacked(objective)], list(map(replay.stacked, aux))

    def _use(self, site: Site, origins: list[Origin | None]) -> None:
        node, uses = site.node, []
        rule = _RULES.get(node.op) if self.rules and len(node.outputs) == 1 else None
        for operand, origin in enumerate(origins):
            if origin and (finish := rule and rule(site, operand, origin)):
                uses.append((origin.position, finish))
            elif origin:
                site.batched[operand] = self._copies_of(node.inputs[operand])
        # Samples that share an output do not share its cotangent.
        shared = all(x is None for x in site.batched)
        outputs = [self.replay.stacked(node.outputs[0])] if shared else run(site)
        if uses:
            outputs = [self.watch(outputs[0])]
            self.uses.append(uses)
        self.replay.finish(node, outputs)

    def _copies_of(self, array: Array) -> Array:
        """The general path: each sample gets a copy of its own, whose gradient is the result."""
        if id(array) not in self.copies:
            origin, shape = self.origins[id(array)], array.shape
            self.afford(origin.position)
            self.copies[id(array)] = self.watch(self.replay.stacked(array))

            def finish(g: Array) -> Tap:
                return _direct(xp.matrix_transpose(_split(g, shape)) if origin.transposed else g, origin)

            self.uses.append([(origin.position, finish)])
        return self.copies[id(array)]


def _moved(node: Node, origin: Origin | None) -> Origin | None:
    """The origin of the node's output, if it only rearranges a variable."""
    if origin and node.op in ("transpose", "SwapAxis") and permutation(node) == [1, 0]:
        return origin._replace(transposed=not origin.transposed)
    if origin and node.op in RESHAPES and (not origin.transposed or node.outputs[0].shape == node.inputs[0].shape):
        return origin
    return None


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


def _dense(site: Site, operand: int, origin: Origin) -> Finish | None:
    outputs, inputs = site.shape(1)
    rows = site.node.outputs[0].size // outputs
    if operand == 1:
        return _contraction(site, 0, (rows, inputs), (rows, outputs), "ti,oi->to", origin)
    return functools.partial(_per_channel, shape=(rows, outputs), axis=1, origin=origin) if operand else None


def _product(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, shapes = site.node, as_matrices(site.node)
    if origin.transposed and shapes[operand] != site.shape(operand):
        return None
    labels = ["ki" if node.get("transpose_a", False) else "ik", "jk" if node.get("transpose_b", False) else "kj"]
    sizes = dict(zip("".join(labels), (*shapes[0], *shapes[1]), strict=True))
    other, equation = 1 - operand, f"{labels[1 - operand]},{labels[operand]}->ij"
    return _contraction(site, other, shapes[other], (sizes["i"], sizes["j"]), equation, origin)


def _convolution(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, out = site.node, site.node.outputs[0].shape
    if not channels_first(node) or operand == 0:
        return None
    if operand == 2:
        return functools.partial(_per_channel, shape=out, axis=1, origin=origin)
    kernel, stride, dilation, pad = Geometry.of(node)
    geometry = Window(kernel, stride, dilation, tuple((p, p) for p in pad), node.get("num_group", 1), False)
    return lambda g: Convolution(_operand(site, 0, site.shape(0)), _split(g, out), geometry)


def _lookup(site: Site, operand: int, origin: Origin) -> Finish | None:
    node, table = site.node, int(site.node.op == "Embedding")
    if operand != table or origin.transposed or site.shape(table) != origin.shape or node.get("axis", 0):
        return None
    count, (size, *row) = node.inputs[1 - table].size, origin.shape
    return lambda g: Lookup(row_indices(node, _operand(site, 1 - table, (count,)), size), _split(g, (count, *row)))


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
            g = g * reshape(run(Site(bare, batched, site.size))[0], (site.size, 1, -1))
        return _per_channel(xp.astype(g, scale.dtype), shape, axis, origin)

    return finish


# `(site, position of the operand that is a variable, its origin)`; `None` for the general path.
_RULES: dict[str, Callable[[Site, int, Origin], Finish | None]] = {
    "FullyConnected": _dense,
    "dot": _product,
    "Convolution": _convolution,
    **dict.fromkeys(["Embedding", "take"], _lookup),
    **dict.fromkeys(["LayerNorm", "BatchNorm", "InstanceNorm", "GroupNorm"], _normalisation),
}
