"""From a seed to a model's description, its weights and its data."""

import functools
import inspect
import math
import operator
from typing import NamedTuple

import numpy as np

from tests.fuzz.framework import TOKENS, Block, Trait
from tests.fuzz.losses import LOSSES

INPUT = "x"  # Its key among a point's values. A variable's key is its position.
OTHERS = 2  # Samples after the batch, for `grad_gram(other=)`.


class Case(NamedTuple):
    blocks: tuple[tuple[Block, dict], ...]
    width: int
    steps: int
    size: int
    residual: bool
    pairs: str | None
    data: str
    loss: str
    native_loss: bool
    training: bool
    compiled: object
    twin: bool = False

    @property
    def sample_shape(self):
        return (2, self.steps, self.width) if self.pairs else (self.steps, self.width)

    def has(self, traits):
        return bool(traits & functools.reduce(operator.or_, (block.traits for block, _ in self.blocks)))

    def layers(self):
        return [
            block.build(self.width, **options, **({"twin": self.twin} if _has_twin(block) else {}))
            for block, options in self.blocks
        ]

    def __str__(self):
        blocks = " > ".join(f"{block.build.__name__}({spelled(options)})" for block, options in self.blocks)
        return f"{blocks}; {spelled(dict(zip(self._fields[1:-1], self[1:-1], strict=True)))}"


class Point(NamedTuple):
    """All that a pass depends on."""

    values: dict
    ids: np.ndarray
    targets: np.ndarray | None


def _has_twin(block):
    return "twin" in inspect.signature(block.build).parameters


def spelled(options):
    plain = str | int | float | list | None
    return ", ".join(f"{name}={repr(own) if isinstance(own, plain) else '...'}" for name, own in options.items())


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_case(framework, rng, shapes):
    """`shapes` is the generator for the sizes, which neighbouring seeds may share."""
    blocks = [pick(rng, list(framework.blocks.values())) for _ in range(pick(rng, (1, 2, 2, 3)))]
    pairs, loss = pick(rng, (None, None, None, None, "twice", "stacked")), pick(rng, list(LOSSES))
    case = Case(
        blocks=tuple((block, {name: pick(rng, own) for name, own in block.choices.items()}) for block in blocks),
        width=pick(shapes, (4, 4, 32)),  # Norms come from Gram matrices only where a layer is wide.
        steps=pick(shapes, (1, 2, 5, 5)),
        size=pick(shapes, (1, 3, 3, 3, 3, 5, 5, 5, 24)),  # TensorFlow's direct calls vectorise from 24 samples on.
        residual=pick(rng, (False, True)),
        pairs=pairs,
        data=pick(rng, ("normal",) * 5 + ("offset", "column", "scales") + ("near",) * (8 if pairs else 1)),
        loss=loss,
        native_loss=loss in framework.losses and pick(rng, (False, True)),
        training=pick(rng, (False, True)),
        compiled=pick(rng, framework.compilers),
    )
    return case._replace(training=False) if case.has(Trait.DROPOUT) else case


def draw_points(case, parameters, state, rng):
    """Two points for variables of these shapes, which agree only in the samples after the batch."""
    first, second = (_point(case, parameters, state, rng) for _ in range(2))
    for own, shared in zip((second.values[INPUT], *second[1:]), (first.values[INPUT], *first[1:]), strict=True):
        if own is not None:
            own[case.size :] = shared[case.size :]
    return first, second


def _point(case, parameters, state, rng):
    values = [rng.normal(size=shape) * (math.prod(shape) ** -0.25 if len(shape) > 1 else 0.5) for shape in parameters]
    values += [rng.uniform(0.5, 1.5, shape) for shape in state]  # Positive, as a variance must be.
    size = case.size + OTHERS
    values = dict(enumerate(values)) | {INPUT: _inputs(case, size, rng)}
    lengths = rng.integers(1, case.steps + 1, (size, 1))
    ids = rng.integers(1, TOKENS, (size, case.steps)) * (np.arange(case.steps) < lengths)
    return Point(
        {key: np.asarray(value, "float32") for key, value in values.items()},
        ids.astype("int32"),
        LOSSES[case.loss].targets(rng, size),
    )


def _inputs(case, size, rng):
    x = rng.normal(size=(size, *case.sample_shape))
    large = 10 ** rng.uniform(1, 4)
    if case.data == "offset":
        x += large
    elif case.data == "column":
        x[..., 0] += large
    elif case.data == "scales":
        x = (x.T * 10 ** rng.uniform(-3, 2, size)).T
    elif case.data == "near":  # The halves of a pair, or else the steps of a sample, nearly agree.
        x = x[:, :1] + x / large
    return x
