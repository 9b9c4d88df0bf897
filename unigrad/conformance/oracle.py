"""A case's right answers, by finite differences of the reference."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from . import reference
from .case import Case, floats
from .reference import Array, derivative


class Oracle:
    """One draw of a case's data, and derivatives there. All draws share the weights."""

    def __init__(self, case: Case, draw: int) -> None:
        self.case = case
        seed = zlib.crc32(case.name.encode())
        rng = np.random.default_rng([seed, draw + 1])
        self.weights = case.net.draw(np.random.default_rng(seed))
        self.inputs = tuple(make(rng) for make in case.inputs)
        self.floating = [index for index, x in enumerate(self.inputs) if x.dtype.kind == "f"]
        self.output = self.run(self.weights, self.inputs)
        self.targets = self._draw_targets(rng)

    def _draw_targets(self, rng: np.random.Generator) -> Any:
        if self.case.loss is None:
            return None
        if self.case.loss == "cross_entropy":
            return rng.integers(0, self.output.shape[-1], self.output.shape[:-1])
        return floats(*self.output.shape, low=0, high=1)(rng)

    def run(self, weights: Array, inputs: tuple[Array, ...], **tap: Any) -> Any:
        return reference.run(self.case.net, weights, inputs, self.case.training, **tap)

    def loss(self, weights: Array, inputs: tuple[Array, ...], rows: slice = slice(None), **tap: Any) -> float:
        output = self.run(weights, tuple(x[rows] for x in inputs), **tap)
        return reference.loss(self.case.loss, output, None if self.targets is None else self.targets[rows])

    def replacing(self, index: int, x: Array) -> tuple[Array, ...]:
        return (*self.inputs[:index], x, *self.inputs[index + 1 :])

    def per_input(self, answer: Callable[[int], Any]) -> Any:
        """Nested as the inputs are, with None for integers."""
        parts = tuple(answer(index) if index in self.floating else None for index in range(len(self.inputs)))
        return parts[0] if len(parts) == 1 else parts

    def per_output(self, answer: Callable[[Callable[[Any], Array]], Any]) -> Any:
        """Nested as the outputs are. `answer` gets a function that picks one output."""
        if not isinstance(self.output, tuple):
            return answer(lambda output: output)
        return tuple(answer(itemgetter(k)) for k in range(len(self.output)))

    @cached_property
    def samples(self) -> list[slice]:
        return [slice(row, row + 1) for row in range(len(self.inputs[0]))]

    @cached_property
    def input_grad(self) -> Any:
        return self.per_input(
            lambda i: derivative(lambda x: self.loss(self.weights, self.replacing(i, x)), self.inputs[i])
        )

    @cached_property
    def param_grad(self) -> Array:
        return derivative(lambda w: self.loss(w, self.inputs), self.weights)

    @cached_property
    def per_sample_grad(self) -> Array:
        return derivative(lambda w: np.array([self.loss(w, self.inputs, r) for r in self.samples]), self.weights)

    def _input_jacobian(self, run: Callable[[tuple[Array, ...], Any], Array]) -> Any:
        return self.per_output(
            lambda pick: self.per_input(lambda i: derivative(lambda x: run(self.replacing(i, x), pick), self.inputs[i]))
        )

    @cached_property
    def jacobian(self) -> Any:
        return self._input_jacobian(lambda inputs, pick: pick(self.run(self.weights, inputs)))

    def _sample_by_sample(self, weights: Array, inputs: tuple[Array, ...], pick: Any) -> Array:
        return np.concatenate([pick(self.run(weights, tuple(x[r] for x in inputs))) for r in self.samples])

    @cached_property
    def batched_jacobian(self) -> Any:
        def blocks(pick: Any, i: int) -> Array:
            full = derivative(
                lambda x: self._sample_by_sample(self.weights, self.replacing(i, x), pick), self.inputs[i]
            )
            return full.sum(full.ndim - self.inputs[i].ndim)  # a sample's output moves with its own row alone

        return self.per_output(lambda pick: self.per_input(lambda i: blocks(pick, i)))

    @cached_property
    def param_jacobian(self) -> Array:
        return derivative(lambda w: self.run(w, self.inputs), self.weights)

    @cached_property
    def batched_param_jacobian(self) -> Array:
        return derivative(lambda w: self._sample_by_sample(w, self.inputs, lambda out: out), self.weights)

    def activation(self, inputs: tuple[Array, ...]) -> Array:
        seen: dict[str | None, Array] = {}
        self.run(self.weights, inputs, tap=seen.setdefault)
        return seen[self.case.layer]

    @cached_property
    def layer_grad(self) -> Array:
        def loss(moved: Array) -> float:
            return self.loss(self.weights, self.inputs, tap=lambda name, a: moved if name == self.case.layer else a)

        return derivative(loss, self.activation(self.inputs))

    @cached_property
    def layer_jacobian(self) -> Array:
        return derivative(lambda x: self.activation(self.replacing(0, x)), self.inputs[0])


@lru_cache(maxsize=1024)
def oracle(case: Case, draw: int = 0) -> Oracle:
    return Oracle(case, draw)
