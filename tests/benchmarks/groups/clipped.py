"""The sum of per-sample gradients, each clipped to norm 1. The peers clip materialised gradients, or add
them up sample by sample, or use Opacus's ghost clipping."""

import unigrad as ug

from ..cell import PEERS
from ..targets import Target, cost, speedup
from ..workload import LOSS, batch_gradient, load, ours
from . import grid
from .per_sample import direct_targets

TITLE = "Clipped gradients"
ORDER = 20
MAX_NORM = 1.0
TARGETS = [
    Target(
        "Speed of prepared `clipped_grad` over Opacus's ghost clipping",
        speedup("prepared", "ghost"),
        at_least=1.5,
        where=lambda result: result.backend == "torch",
    ),
    Target(
        "Speed of prepared `clipped_grad` over the best peer, on the other backends",
        speedup("prepared", *PEERS),
        at_least=5,
        mean=True,
        where=lambda result: result.backend != "torch",
    ),
    Target(
        "Time of prepared `clipped_grad` over a batch gradient, MLP and transformer",
        cost("prepared", "batch"),
        at_most=1.3,
        where=lambda result: result.model != "cnn",
    ),
    Target("The same, CNN", cost("prepared", "batch"), at_most=1.7, where=lambda result: result.model == "cnn"),
    *direct_targets("clipped_grad"),
]


def cells(backend):
    return grid(backend, ways, ["clipped_grad"])


def ways(backend, call, model, size):
    work = load(backend, model, size)
    unigrad = ours(ug.clipped_grad, work.model, work.x, work.y, loss=LOSS, max_norm=MAX_NORM)
    return [*work.clipped_grad(MAX_NORM), *unigrad, *batch_gradient(work)]
