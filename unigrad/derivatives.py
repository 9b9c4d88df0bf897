"""A call's forward pass as a function that a backend can differentiate, in either direction."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from unigrad import arrays, nests
from unigrad.arguments.selection import Wanted
from unigrad.call import Call, Seen
from unigrad.contract.backend import Arrays, Gradients, Pullback, Watch
from unigrad.errors import disconnected
from unigrad.point import Point

Pass = Callable[[Point], tuple[Arrays, Seen]]


class Function:
    """A pass at a point, as a function of what is wanted."""

    def __init__(self, call: Call, forward: Pass, point: Point, wanted: Wanted) -> None:
        self.call, self.backend, self.wanted = call, call.backend, wanted
        self.primals, self.variables = point.primals(wanted), point.variables(wanted)
        self._forward, self._point, self._packer = forward, point, nests.Packer(call.backend)

    def __call__(self, primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
        outputs, seen = self._forward(self._point.moved(self.wanted, primals, values))
        return outputs, self._packer.pack(seen)

    def seen(self, aux: Arrays) -> Seen:
        return self._packer.unpack(aux)

    def record(self) -> Pullback:
        return self.backend.vjp(self, self.primals, self.variables, graph=self.call.graph)

    def require(self, reached: Sequence[bool], pullback: Pullback | None = None) -> None:
        """Raise unless everything that the call named is reached."""
        for asked, members in self.wanted.required:
            if not any(reached[i] for i in members):
                self.call.guard()
                second_opinion = (pullback or self.record()).reaches()
                if not second_opinion or not any(second_opinion[i] for i in members):
                    raise disconnected(asked)


class Pushforward:
    """Forward mode: the backend's own, or else the transpose of a pullback."""

    outputs: Arrays
    aux: Arrays

    def __init__(self, function: Function) -> None:
        self._backend, self._graph = function.backend, function.call.graph
        self._arguments = (function, function.primals, function.variables)
        self._native = True

    def push(self, tangents: Gradients) -> Gradients:
        return self._push(tangents, many=False)

    def push_many(self, tangents: Gradients) -> Gradients:
        return self._push(tangents, many=True)

    def _push(self, tangents: Gradients, many: bool) -> Gradients:
        if self._native:
            try:
                self.outputs, self.aux, pushed = self._backend.jvp(*self._arguments, tangents, many=many)
                return pushed
            except Exception:  # Such as a custom reverse rule. An error of the model's own comes again below.
                self._native = False
        transposed, reached = self._transposed
        own = [tangents[i] for i in reached]
        if all(tangent is None for tangent in own):
            return [None] * len(self.outputs)
        pushed = transposed.pull_many(own) if many else transposed.pull(own)
        if all(tangent is None for tangent in pushed):  # Reached, with a derivative that is zero throughout.
            lead = self._backend.shape(next(t for t in own if t is not None))[:1] if many else ()
            pushed[0] = arrays.zeros(self._backend, lead + self._backend.shape(self.outputs[0]), self.outputs[0])
        return pushed

    @functools.cached_property
    def _transposed(self) -> tuple[Pullback, list[int]]:
        backend = self._backend
        pullback = backend.vjp(*self._arguments, graph=True)
        pullback.check_linear()
        self.outputs, self.aux = pullback.outputs, pullback.aux
        reached: list[int] = []

        def pull(cotangents: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            gradients = pullback.pull(cotangents)
            reached[:] = [i for i, gradient in enumerate(gradients) if gradient is not None]
            return [gradients[i] for i in reached], []

        # A pullback is linear, so any cotangent serves as the point to differentiate it at.
        ones = [backend.xp.ones_like(output) for output in self.outputs]
        return backend.vjp(pull, ones, [], graph=self._graph), reached
