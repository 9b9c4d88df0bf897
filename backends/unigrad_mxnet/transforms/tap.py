"""Finds each use of a parameter in a one-sample trace, and gets its per-sample cotangent in one backward pass."""

from collections.abc import Callable

from unigrad.contract.backend import Arrays, Gradients, OneSample, Pullback, Watch
from unigrad.contract.taps import Tap
from unigrad_mxnet import namespace as xp
from unigrad_mxnet.private import Array
from unigrad_mxnet.rules.batching import Site, run_batched
from unigrad_mxnet.rules.lowering import LOWERINGS
from unigrad_mxnet.rules.taps import TAPS, Finish, Origin, moved, of_copies
from unigrad_mxnet.runtime.operators import cut, full_like, reshape
from unigrad_mxnet.runtime.session import current, recording
from unigrad_mxnet.transforms.autograd import record
from unigrad_mxnet.transforms.vectorise import Replay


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
    (objectives,) = pullback.outputs
    taps: list[list[Tap]] = [[] for _ in variables]
    with recording(graph):
        for uses, g in zip(tapper.uses, _cotangents(pullback, replay.size, replay.outputs[0].size), strict=True):
            if g is not None:
                for position, finish in uses:
                    taps[position].append(finish(g))
    keep = (lambda array: array) if graph else cut
    return taps, keep(objectives), list(map(keep, pullback.aux))


def _cotangents(pullback: Pullback, size: int, count: int) -> Gradients:
    """`(B, K, elements)` for each watched array, by one backward pass for each of the objective's `count` elements."""
    (objectives,) = pullback.outputs
    if count == 1:
        return [None if g is None else reshape(g, (size, 1, -1)) for g in pullback.pull([full_like(objectives, 1)])]
    identity = xp.eye(count, dtype=objectives.dtype, device=objectives.ctx)
    pulled = [pullback.pull([reshape(xp.broadcast_to(row, (size, count)), objectives.shape)]) for row in identity]
    return [
        None if gs[0] is None else xp.stack([reshape(g, (size, -1)) for g in gs], axis=1)
        for gs in zip(*pulled, strict=True)
    ]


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
            elif origin := moved(node, origins[0]):
                self.origins[id(node.outputs[0])] = origin
            else:
                self._use(replay.site(node), origins)
        objective, *aux = replay.outputs
        if id(objective) in self.origins:
            replay.batched[id(objective)] = self._copies_of(objective)
        return [replay.stacked(objective)], list(map(replay.stacked, aux))

    def _use(self, site: Site, origins: list[Origin | None]) -> None:
        node, uses = site.node, []
        rule = TAPS.get(node.op) if self.rules and len(node.outputs) == 1 else None
        for operand, origin in enumerate(origins):
            if origin and (finish := rule and rule(site, operand, origin)):
                uses.append((origin.position, finish))
            elif origin:
                site.batched[operand] = self._copies_of(node.inputs[operand])
        # Samples that share an output do not share its cotangent.
        shared = all(x is None for x in site.batched)
        outputs = [self.replay.stacked(node.outputs[0])] if shared else run_batched(site)
        if uses:
            outputs = [self.watch(outputs[0])]
            self.uses.append(uses)
        self.replay.finish(node, outputs)

    def _copies_of(self, array: Array) -> Array:
        """The general path: each sample gets a copy of its own, whose gradient is the result."""
        if id(array) not in self.copies:
            origin = self.origins[id(array)]
            self.afford(origin.position)
            self.copies[id(array)] = self.watch(self.replay.stacked(array))
            self.uses.append([(origin.position, of_copies(origin, array.shape))])
        return self.copies[id(array)]
