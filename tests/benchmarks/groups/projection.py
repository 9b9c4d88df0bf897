"""Projections to 512 dimensions. The yardstick materialises the gradients with prepared `per_sample_grad` and
multiplies them by a Gaussian matrix. That matrix would take up to 7 GB, so one 32 MB block of it stands in for all
the others, which favours the yardstick. The peer that gives the reference value applies unigrad's own projection to
the materialised gradients."""

import functools

import numpy as np

import unigrad as ug
from unigrad import registry
from unigrad.samples.factors import Dense
from unigrad.samples.sketch import Sketch

from ..cell import Way
from ..targets import Target, speedup
from ..workload import LOSS, load, native, ours
from . import grid

TITLE = "Projected gradients"
ORDER = 32
DIM, TINY_DIM, BLOCK = 512, 4, 1 << 14
TARGETS = [
    Target(
        "Speed of prepared `projected_grad` over materialising and projecting", speedup("prepared", "batch"), at_least=5
    )
]


def cells(backend):
    return grid(backend, ways, ["projected_grad"], ["mlp", "transformer"])


def ways(backend, call, model, size):
    work, array, engine = load(backend, model, size), native(backend).array, registry.get(backend)
    dim, xp = TINY_DIM if size == "tiny" else DIM, engine.xp
    materialise = ug.prepare(ug.per_sample_grad, work.model, loss=LOSS)
    samples = work.x.shape[0]

    def rows():
        return ((name, g, xp.reshape(g, (samples, -1))) for name, g in materialise(work.x, work.y).items())

    @functools.cache
    def gaussian(height):
        return array(np.random.default_rng(0).standard_normal((height, dim), np.float32) / np.float32(dim**0.5))

    @functools.cache
    def sketch(name, shape):
        own = Sketch(0, dim, name, shape, lambda table: array(table.astype(f"{table.dtype.kind}4")))
        compiled = engine.framework.jit if backend == "jax" else lambda function: function
        return compiled(lambda matrix: own(engine, Dense(matrix), samples))

    def by_gaussian():
        blocks = (m[:, i : min(i + BLOCK, m.shape[1])] for _, _, m in rows() for i in range(0, m.shape[1], BLOCK))
        return sum(xp.matmul(block, gaussian(block.shape[1])) for block in blocks)

    def by_sketch():
        return sum(sketch(name, tuple(g.shape[1:]))(matrix) for name, g, matrix in rows())

    return [
        Way("materialise, then unigrad's projection", "eager", by_sketch),
        Way("materialise, then a Gaussian matrix", "batch", by_gaussian),
        *ours(ug.projected_grad, work.model, work.x, work.y, loss=LOSS, dim=dim),
    ]
