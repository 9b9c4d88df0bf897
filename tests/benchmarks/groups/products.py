"""`jvp` is along the input, and `hvp` along all parameters. MXNet has no forward mode, so its native `jvp`
takes one backward pass for each output, and it lacks the second derivatives that `hvp` needs on these
models."""

import unigrad as ug

from ..cell import PEERS
from ..targets import Target, speedup
from ..workload import LOSS, load, ours
from . import grid

TITLE = "Jacobian-vector and Hessian-vector products"
ORDER = 50
TARGETS = [
    Target(
        "Speed of prepared `jvp` and `hvp` over the best native code",
        speedup("prepared", *PEERS),
        at_least=0.95,
    )
]


def cells(backend):
    calls = ["jvp"] if backend == "mxnet" else ["jvp", "hvp"]
    yield from grid(backend, ways, calls, ["mlp"])
    yield from grid(backend, ways, calls, ["cnn", "transformer"], ["tiny", "large"])


def ways(backend, call, model, size):
    work = load(backend, model, size, floating=call == "jvp")
    if call == "jvp":
        return [*work.jvp(), *ours(ug.jvp, work.model, work.x, work.tangent)]
    # The weights serve as the vector, since every peer can list those in its own order.
    vector = ug.parameters(work.model)
    return [*work.hvp(), *ours(ug.hvp, work.model, work.x, work.y, loss=LOSS, params="*", vector=vector)]
