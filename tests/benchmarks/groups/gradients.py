"""The wrappers are EagerPy and `keras.ops.grad`, called as their documentation shows; neither runs on MXNet.
For `input_grad` the transformer takes embeddings."""

import unigrad as ug

from ..cell import PEERS
from ..targets import Target, cost, speedup
from ..workload import LOSS, load, ours
from . import grid

TITLE = "Input and parameter gradients"
ORDER = 40
TARGETS = [
    Target(
        "Time of a direct `input_grad` or `param_grad` over a native eager call of 5 ms or more",
        cost("direct", "eager"),
        at_most=1.1,
        where=lambda result: result.failure or (result.seconds("eager") or 0) >= 0.005,
    ),
    Target(
        "Speed of prepared `input_grad` and `param_grad` over the best native code",
        speedup("prepared", *PEERS),
        at_least=0.95,
    ),
    Target(
        "Speed of prepared `input_grad` over the faster of EagerPy and `keras.ops.grad`",
        speedup("prepared", "wrapper"),
        at_least=2,
        mean=True,
        where=lambda result: result.call == "input_grad",
    ),
]


def cells(backend):
    return grid(backend, ways, ["input_grad", "param_grad"])


def ways(backend, call, model, size):
    work = load(backend, model, size, floating=call == "input_grad")
    return [*getattr(work, call)(), *ours(getattr(ug, call), work.model, work.x, work.y, loss=LOSS)]
