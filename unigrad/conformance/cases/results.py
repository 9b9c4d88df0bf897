"""`Grads`, `parameters`, `assign` and `namespace`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import numpy as host

import unigrad as ug

from ..case import Case, direction, floats
from ..check import every, mutable, scenario
from ..nets import Dense, Net
from ..trial import Trial, require
from .factored import TIED
from .layers import MLP, NORMALISED

SPARE = Case("spare", Net(lambda m, x: m.used(x), used=Dense(4, 2), spare=Dense(4, 2)), (floats(3, 4),))


@scenario("result", flavours=every)
def grads(t: Trial) -> None:
    s = t.build(MLP)
    grads = ug.param_grad(s.model, s.x, s.y, loss=MLP.loss)
    require(isinstance(grads, Mapping) and not isinstance(grads, MutableMapping), "Grads must be read-only")
    kernels = set(grads) - {"fc1.bias", "fc2.bias"}
    require(kernels in ({"fc1.weight", "fc2.weight"}, {"fc1.kernel", "fc2.kernel"}), f"the names are {list(grads)}")
    require(all(name in repr(grads) for name in grads), "the repr should be a table of the names")
    require(not grads.unused, f"every parameter is used, not {grads.unused}")
    t.match(grads.flatten(), s.flat(s.oracle.param_grad))
    t.match(grads.norm(), np.linalg.norm(s.oracle.param_grad))
    t.match(grads.numpy(), s.named(s.oracle.param_grad), numpy=True)
    t.match(ug.per_sample_grad(s.model, s.x, s.y, loss=MLP.loss).flatten(), s.flat(s.oracle.per_sample_grad))
    blocks = ug.jacobian(s.model, s.x, params="*", batched=True)
    t.match(blocks.flatten(), s.flat(s.oracle.batched_param_jacobian).reshape(6, -1))


@scenario("result", each=("param_grad", "per_sample_grad"), flavours=every, prepared=True)
def unused(t: Trial, op: str) -> None:
    s = t.build(SPARE)
    grads = s.expect(s.named(getattr(s.oracle, op)), getattr(ug, op))
    require(set(grads.unused) == set(s.named(s.oracle.weights, "spare")), f"unused is {grads.unused}")


@scenario("result", each=("mapping", "vector"), flavours=every)
def assign(t: Trial, form: str) -> None:
    s = t.build(MLP)
    old, earlier, new = s.oracle.weights, ug.parameters(s.model), direction(s.oracle.weights.size)
    model = ug.assign(s.model, t.arrays(s.named(new) if form == "mapping" else s.flat(new)))
    t.match(ug.parameters(model), s.named(new))
    t.match(earlier, s.named(old))
    value, _ = ug.input_grad(model, s.x, with_value=True)
    t.match(value.output, s.oracle.run(new, s.oracle.inputs))


# A case, and the layer to select.
_TREES = {"whole": (MLP, None), "selected": (NORMALISED, "norm"), "tied": (TIED, None)}


@scenario("result", each=_TREES, flavours=lambda kit: every(kit) if kit.descend else (), quick="all")
def tree(t: Trial, kind: str) -> None:
    """A native step along `.tree()` moves each selected parameter by its own gradient, once, and no other."""
    case, layer = _TREES[kind]
    s = t.build(replace(case, loss=None))
    weights, steps = s.named(s.oracle.weights), s.named(s.oracle.param_grad, layer or "")
    with t.unchanged(s.model):
        gradients = ug.param_grad(s.model, s.x, params=layer).tree()
    moved = t.kit.descend(s.model, gradients)  # type: ignore[misc]
    t.match(ug.parameters(moved), {name: weight - steps.get(name, 0) for name, weight in weights.items()})


@scenario("result", flavours=mutable)
def store(t: Trial) -> None:
    s = t.build(MLP)
    grads, before = ug.param_grad(s.model, s.x, s.y, loss=MLP.loss), t.kit.state(s.model)
    buffers = [key for key in before if key.endswith(".grad")]
    try:
        grads.store()
    except ug.UnsupportedError:
        require(not buffers, "this framework has gradient buffers")
    else:
        require(t.changes(before, s.model) == sorted(buffers), "all buffers should change, and nothing else")
        stored = [t.kit.state(s.model)[key] for key in buffers]
        t.match(stored, list(s.named(s.oracle.param_grad).values()), numpy=True)


def _elementwise(name: str, xp: Any, x: Any) -> Any:
    return getattr(xp, name)(xp.abs(x) if name in ("log", "log1p", "sqrt") else x)


def _reduced(name: str, xp: Any, x: Any) -> Any:
    reduce = getattr(xp, name)
    return reduce(x, axis=0) * reduce(x, axis=1, keepdims=True) + reduce(x)


_ELEMENTWISE = ("abs", "cos", "exp", "sign", "sin", "tanh", "conj", "real", "log", "log1p", "sqrt")
_NAMESPACE: dict[str, Callable[[Any, Any], Any]] = {
    **{name: partial(_elementwise, name) for name in _ELEMENTWISE},
    **{name: partial(_reduced, name) for name in ("sum", "mean", "max", "min")},
    "all_any": lambda xp, x: (
        xp.astype(xp.all(x > 0, axis=0), xp.float32) + xp.astype(xp.any(x > 0, axis=0), xp.float32)
    ),
    "arange": lambda xp, x: xp.astype(xp.arange(1, 7, 2), xp.float32),
    "argmax": lambda xp, x: xp.astype(xp.argmax(x, axis=1), xp.float32),
    "asarray": lambda xp, x: xp.asarray([[1.5, 2]], dtype=xp.float32),
    "astype": lambda xp, x: xp.astype(xp.astype(3 * x, xp.int32), xp.float32),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (2, 3, 4)),
    "clip": lambda xp, x: xp.clip(x, -0.5, 0.5) + xp.clip(x, max=0.25) + xp.clip(x, x / 2 - 0.1, x / 2 + 0.1),
    "concat": lambda xp, x: xp.concat([x, 2 * x], axis=-1),
    "eye": lambda xp, x: xp.eye(3, dtype=xp.float32),
    "isfinite": lambda xp, x: xp.astype(xp.isfinite(xp.exp(x * 1e4)), xp.float32),
    "matmul": lambda xp, x: xp.matmul(xp.stack([x, 2 * x]), xp.permute_dims(x, (1, 0))),
    "maximum_minimum": lambda xp, x: xp.maximum(x, x[:1]) - xp.minimum(x, x[:, :1]),
    "ones_zeros": lambda xp, x: xp.ones((3, 4), dtype=xp.float32) + xp.zeros((4,), dtype=xp.float32),
    "ones_like_zeros_like": lambda xp, x: xp.ones_like(x) + xp.zeros_like(x),
    "reshape": lambda xp, x: xp.reshape(x, (2, -1)),
    "stack": lambda xp, x: xp.stack([x, 2 * x], axis=1),
    "take": lambda xp, x: xp.take(x, xp.astype(2 * xp.abs(x[0, :3]), xp.int32), axis=1),
    "where": lambda xp, x: xp.where(x > 0, x, x[:1] * 2),
}


@scenario("result", each=_NAMESPACE)
def namespace(t: Trial, name: str) -> None:
    x = t.array(direction(3, 4))
    with np.errstate(over="ignore"):
        expected = _NAMESPACE[name](host, direction(3, 4))
    # Arrays made from nothing lie on the default device, so only the values are compared.
    got = _NAMESPACE[name](ug.namespace(x), x)
    require(t.kit.describe(got), f"the result should be a native array, and is {type(got)}")
    t.match(t.kit.numpy(got), expected, numpy=True)
