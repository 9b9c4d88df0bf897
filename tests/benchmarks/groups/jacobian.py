"""Wide, tall and square are Jacobians of an MLP at one point. The others are per-sample Jacobians of the
logits (`batched=True`). The standard calls are `torch.autograd.functional.jacobian`, `tape.jacobian` or
`batch_jacobian`, `jax.jacobian`, and a loop over the outputs on MXNet."""

import unigrad as ug

from ..cell import PEERS, UNCOMPILED
from ..specs import MODELS
from ..targets import Target, speedup
from ..workload import load, ours
from . import grid

TITLE = "Jacobians"
ORDER = 60
TARGETS = [
    Target("Speed of prepared `jacobian` over the best native way", speedup("prepared", *PEERS), at_least=0.95),
    Target(
        "Speed of prepared `jacobian` over the framework's standard call",
        speedup("prepared", "standard"),
        at_least=2,
        mean=True,
    ),
    Target("Speed of direct `jacobian` over the best uncompiled way", speedup("direct", *UNCOMPILED), at_least=1),
]


def cells(backend):
    yield from grid(backend, ways, ["jacobian"], ["wide", "tall", "square", "cnn"])
    yield from grid(backend, ways, ["jacobian"], ["mlp", "transformer"], ["tiny", "small"])


def ways(backend, call, model, size):
    work = load(backend, model, size, floating=True)
    if model in MODELS:
        return [*work.batched_jacobian(), *ours(ug.jacobian, work.model, work.x, batched=True)]
    return [*work.jacobian(), *ours(ug.jacobian, work.model, work.x)]
