"""Prepared `per_sample_norm`, `clipped_grad` and `grad_gram` beside a plain batch gradient, on the large
models at their own batch size and at ten times that. Each runs once. No peer fits in memory at the larger
batch, so values are compared in the other groups."""

from dataclasses import replace
from functools import partial

import unigrad as ug

from ..targets import Target, ratio
from ..workload import LOSS, batch_gradient, load, ours
from . import grid

TITLE = "Memory without per-sample gradients"
ORDER = 30
OPTIONS = {"per_sample_norm": {}, "clipped_grad": {"max_norm": 1.0}, "grad_gram": {}}


def memory(result):
    return ratio(result.bytes("prepared"), result.bytes("batch"))


TARGETS = [
    Target(
        "Peak memory of norms, clipping and Gram matrices over a batch gradient, MLP and transformer",
        memory,
        at_most=1.5,
        where=lambda result: result.model != "cnn",
    ),
    Target("The same, CNN", memory, at_most=3, where=lambda result: result.model == "cnn"),
]


def cells(backend):
    for times in (1, 10):
        for cell in grid(backend, partial(ways, times=times), OPTIONS, sizes=["tiny", "large"]):
            yield replace(cell, call=f"{cell.call} at {times}x batch", memory_only=True)


def ways(backend, call, model, size, times):
    work = load(backend, model, size, times=times)
    _, prepared = ours(getattr(ug, call), work.model, work.x, work.y, loss=LOSS, **OPTIONS[call])
    # The eager gradient keeps no buffers between calls, so all of its memory shows.
    return [prepared, batch_gradient(work)[0]]
