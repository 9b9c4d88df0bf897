"""The peers are `vmap(grad)`, Opacus (hooks and expanded weights), BackPACK, `tf.vectorized_map` with and
without XLA, `jit(vmap)`, `jit(lax.map)`, and a loop over a hybridized block."""

import unigrad as ug

from ..cell import PEERS, UNCOMPILED
from ..targets import Target, cost, speedup
from ..workload import LOSS, batch_gradient, load, ours
from . import grid

TITLE = "Per-sample gradients"
ORDER = 10


def direct_targets(call):
    return [
        Target(
            f"Speed of direct `{call}` over the best uncompiled way",
            speedup("direct", *UNCOMPILED),
            at_least=1,
        ),
        Target(
            f"Time of direct `{call}` over prepared, on torch and MXNet",
            cost("direct", "prepared"),
            at_most=1.15,
            where=lambda result: result.backend in ("torch", "mxnet"),
        ),
    ]


_TEXT = "Speed of prepared `per_sample_grad` over the best peer"
_FIGURE = speedup("prepared", *PEERS)
TARGETS = [
    Target(_TEXT, _FIGURE, at_least=2, mean=True),
    *(
        Target(f"The same, on {name}", _FIGURE, at_least=bound, mean=True, where=lambda r, b=name: r.backend == b)
        for name, bound in {"torch": 2, "tensorflow": 1.2, "mxnet": 2, "jax": 2}.items()
    ),
    Target(_TEXT, _FIGURE, at_least=0.95),
    *direct_targets("per_sample_grad"),
]


def cells(backend):
    return grid(backend, ways, ["per_sample_grad"])


def ways(backend, call, model, size):
    work = load(backend, model, size)
    unigrad = ours(ug.per_sample_grad, work.model, work.x, work.y, loss=LOSS)
    return [*work.per_sample_grad(), *unigrad, *batch_gradient(work)]
