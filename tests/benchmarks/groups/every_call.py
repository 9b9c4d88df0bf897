"""Each call, direct, prepared and on NumPy inputs, on a model that nothing was tuned to: a gated residual
block with layer normalisation and a 1-D convolution. These cells have no targets; they show where a gap
is. Each has one native way of each kind, so TensorFlow's peer is a graph without XLA, and torch's is eager."""

import numpy as np

import unigrad as ug

from ..cell import PEERS, Way
from ..workload import LOSS, load, ours
from . import grid

TITLE = "Every call on a model that was held out"
ORDER = 90
TARGETS = []
CALLS = (
    "input_grad",
    "param_grad",
    "per_sample_grad",
    "per_sample_norm",
    "clipped_grad",
    "grad_gram",
    "layer_grad",
    "jacobian",
    "jvp",
    "hvp",
)


def cells(backend):
    return grid(backend, ways, [call for call in CALLS if (backend, call) != ("mxnet", "hvp")], ["mixer"])


def ways(backend, call, model, size):
    work = load(backend, model, size)
    op, args, options = getattr(ug, call), (work.x, work.y), {"loss": LOSS}
    native = getattr(work, call)
    match call:
        case "clipped_grad":
            options["max_norm"], native = 1.0, lambda: work.clipped_grad(1.0)
        case "layer_grad":
            options["layers"] = "stem"
        case "jacobian":
            args, options, native = (work.x,), {"batched": True}, work.batched_jacobian
        case "jvp":
            args, options = (work.x, work.tangent), {}
        case "hvp":
            options |= {"params": "*", "vector": ug.parameters(work.model)}
    arrays = [
        arg.asnumpy() if backend == "mxnet" else np.array(arg.cpu() if backend == "torch" else arg) for arg in args
    ]
    # Compiling every peer would take longer than all the timing here, so take the first of each role.
    first = {way.role: way for way in reversed(native()) if way.role in PEERS}
    return [
        *first.values(),
        *ours(op, work.model, *args, **options),
        Way("unigrad on NumPy", "numpy", lambda: op(work.model, *arrays, **options)),
    ]
