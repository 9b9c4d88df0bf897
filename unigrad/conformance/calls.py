"""Each public call with each method and mode, and its right answer on any case."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np

import unigrad as ug
from unigrad import registry
from unigrad.contract.taps import Direct

from .case import Case, direction
from .oracle import Oracle, oracle
from .reference import hessian_product
from .trial import Subject, Trial, require


@dataclass(frozen=True)
class Call:
    op: str
    answer: Callable[[Subject, Oracle], Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    #: Options that depend on the case, and what stands in the place of the targets.
    extra: Callable[[Subject], dict[str, Any]] = lambda subject: {}
    tangent: Callable[[Subject], Any] | None = None
    view: Callable[[Any], Any] = lambda result: result

    def varied(self, **options: Any) -> Call:
        return replace(self, options={**self.options, **options})


def _norms(s: Subject, o: Oracle) -> np.ndarray:
    return np.linalg.norm(s.flat(o.per_sample_grad), axis=1)


def _max_norm(s: Subject) -> float:
    """Between the largest norm and the smallest, so that some samples are clipped and some are not."""
    return float(_norms(s, s.oracle).mean())


def _clipped(s: Subject, o: Oracle) -> Any:
    norms = _norms(s, o)
    return s.named(np.minimum(1, _max_norm(s) / norms) @ o.per_sample_grad), norms


def _norms_by_name(s: Subject, o: Oracle) -> Any:
    return {name: np.linalg.norm(g.reshape(len(g), -1), axis=1) for name, g in s.named(o.per_sample_grad).items()}


def _gram(s: Subject, o: Oracle, other: Oracle) -> np.ndarray:
    return s.flat(o.per_sample_grad) @ s.flat(other.per_sample_grad).T


def _weight_direction(s: Subject) -> np.ndarray:
    """Zero at the weights that this framework's layers lack."""
    size = s.oracle.weights.size
    return direction(size) * np.isin(np.arange(size), s.flat(np.arange(size)))


def _input_direction(s: Subject) -> np.ndarray:
    return direction(*s.oracle.inputs[0].shape)


def _jvp(s: Subject, o: Oracle) -> Any:
    step, x = 1e-6 * _input_direction(s), o.inputs[0]
    ahead, behind = (o.run(o.weights, o.replacing(0, moved)) for moved in (x + step, x - step))
    return o.per_output(lambda pick: (pick(ahead) - pick(behind)) / 2e-6)


def _hvp(s: Subject, o: Oracle) -> np.ndarray:
    return hessian_product(lambda x: o.loss(o.weights, o.replacing(0, x)), o.inputs[0], _input_direction(s))


def _param_hvp(s: Subject, o: Oracle) -> Any:
    return s.named(hessian_product(lambda w: o.loss(w, o.inputs), o.weights, _weight_direction(s)))


CALLS = {
    "input_grad": Call("input_grad", lambda s, o: o.input_grad),
    "param_grad": Call("param_grad", lambda s, o: s.named(o.param_grad)),
    "per_sample_grad": Call("per_sample_grad", lambda s, o: s.named(o.per_sample_grad)),
    "per_sample_norm": Call("per_sample_norm", _norms),
    "per_sample_norm.per_param": Call("per_sample_norm", _norms_by_name, {"per_param": True}),
    "clipped_grad": Call(
        "clipped_grad",
        _clipped,
        extra=lambda s: {"max_norm": _max_norm(s)},
        view=lambda grads: (grads, grads.sample_norms),
    ),
    "grad_gram": Call("grad_gram", lambda s, o: _gram(s, o, o)),
    "grad_gram.other": Call(
        "grad_gram", lambda s, o: _gram(s, o, oracle(s.case, 1)), extra=lambda s: {"other": s.batch(1)}
    ),
    "jacobian": Call("jacobian", lambda s, o: o.jacobian),
    "jacobian.batched": Call("jacobian", lambda s, o: o.batched_jacobian, {"batched": True}),
    "jacobian.params": Call("jacobian", lambda s, o: s.named(o.param_jacobian), {"params": "*"}),
    "jacobian.params.batched": Call(
        "jacobian", lambda s, o: s.named(o.batched_param_jacobian), {"params": "*", "batched": True}
    ),
    "jacobian.output": Call("jacobian", lambda s, o: o.layer_jacobian, extra=lambda s: {"output": s.case.layer}),
    "layer_grad": Call(
        "layer_grad",
        lambda s, o: {s.case.layer: (o.activation(o.inputs), o.layer_grad)},
        extra=lambda s: {"layers": [s.case.layer]},
    ),
    "jvp": Call("jvp", _jvp, {"wrt": 0}, tangent=_input_direction),
    "jvp.params": Call(
        "jvp",
        lambda s, o: o.param_jacobian @ _weight_direction(s),
        {"params": "*"},
        tangent=lambda s: s.named(_weight_direction(s)),
    ),
    "hvp": Call("hvp", _hvp, {"wrt": 0}, lambda s: {"vector": s.trial.array(_input_direction(s), s.case.dtype)}),
    "hvp.params": Call(
        "hvp",
        _param_hvp,
        {"params": "*"},
        lambda s: {"vector": s.trial.array(s.flat(_weight_direction(s)), s.case.dtype)},
    ),
}
for _name in ("per_sample_grad", "per_sample_norm", "clipped_grad", "grad_gram"):
    CALLS |= {f"{_name}.{how}": CALLS[_name].varied(method=how) for how in ("factored", "vmap", "loop")}
for _name in ("jacobian", "jacobian.batched", "jacobian.params"):
    CALLS |= {f"{_name}.{how}": CALLS[_name].varied(mode=how) for how in ("reverse", "forward")}


@contextmanager
def _watching_rules(subject: Subject) -> Iterator[None]:
    """A parameter without a rule still comes out right, only slowly, so look at the backend's taps.

    Scales and biases are left out: for them the gradient itself is the cheapest tap.
    """
    slots = subject.case.net.slots()
    kernels = {
        subject.name(layer, key)
        for layer, key, shape, _ in slots
        if len(shape) > (2 if key == "value" else 1)  # a bare matrix is a bias over positions
    }
    backend, names, general = registry.get(subject.trial.kit.name), list(subject.layout), set()
    tap = backend.tap

    def watched(*args: Any, **options: Any) -> Any:
        result = tap(*args, **options)
        for name, taps in zip(names, result[0], strict=True):
            if name in kernels and any(isinstance(use, Direct) for use in taps):
                general.add(name)
        return result

    with mock.patch.object(backend, "tap", watched):
        yield
    require(not general, f"no factored rule covered {sorted(general)}")


def run_call(trial: Trial, case: Case, call: Call) -> Callable[[], Any]:
    """Call on two batches, and only then look at the results: the second must not be stale, and must not
    have overwritten the first. Returns a function that calls once more."""
    subject = trial.build(case)
    options = {**call.options, **call.extra(subject), **subject.options}
    batches: list[tuple[Any, ...]] = [subject.batch(draw) for draw in (0, 1)]
    if call.tangent:
        batches = [(x, trial.arrays(call.tangent(subject), case.dtype)) for x, _ in batches]
    elif call.op == "jacobian":
        batches = [(x,) for x, _ in batches]
    else:
        options["loss"] = case.loss
    method = options.get("method")
    with trial.unchanged(subject.model, batches), _watching_rules(subject) if method == "factored" else nullcontext():
        step = trial.bind(getattr(ug, call.op), subject.model, **options)
        results = [step(*batch) for batch in batches]
    # Second differences are good to about 1e-7, which is too coarse for the float64 tolerance.
    like = "float32" if call.op == "hvp" else ""
    for draw, result in enumerate(results):
        trial.match(call.view(result), call.answer(subject, oracle(case, draw)), case.dtype, like=like)
        if isinstance(result, ug.Grads):
            require(list(result) == list(subject.layout), "the names are not in the order of ug.parameters")
            require(not method or result.method == method, f"asked for {method}, and got {result.method}")
    return lambda: step(*batches[0])
