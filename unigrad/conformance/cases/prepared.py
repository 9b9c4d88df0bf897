"""What `prepare` fixes at its trace, and what it must read on each call."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug

from ..calls import CALLS, run_call
from ..check import every, mutable, scenario
from ..nets import Net
from ..oracle import oracle
from ..trial import Trial, require
from .layers import MLP, NORMALISED, SCALED
from .promises import with_weight_decay

A = np.array([1.0, 2, 3])


@scenario("prepare", each=[call for call in CALLS if "." not in call], flavours=every)
def compiles(t: Trial, call: str) -> None:
    """Where compiling fails the call runs directly, and is right: only the model's Python can tell."""
    passes: list[bool] = []

    def forward(m: Any, x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            passes.append(True)
        return MLP.net.forward(m, x)

    again = run_call(Trial(t.kit, prepared=True), replace(MLP, net=Net(forward, **MLP.net.layers)), CALLS[call])
    passes.clear()
    again()
    require(not passes, "a third call ran the model's Python again")


@scenario("prepare", flavours=lambda kit: mutable(kit) if kit.train else (), prepared=True, quick="all")
def follows_the_models_own_mode(t: Trial) -> None:
    s, training = t.build(NORMALISED), oracle(replace(NORMALISED, training=True))
    step = t.bind(ug.input_grad, s.model, loss="mse")
    t.match(step(s.x, s.y), s.oracle.input_grad)
    t.kit.train(s.model)  # type: ignore[misc]
    with t.unchanged(s.model):
        t.match(step(s.x, s.y), training.input_grad)
    s.expect(s.oracle.input_grad, ug.input_grad, training=False)


@scenario("prepare")
def follows_arguments_that_are_not_arrays(t: Trial) -> None:
    step, x = ug.prepare(ug.input_grad, lambda x, power, factor: x**power * factor, wrt=0), t.array(A)
    for power, factor in ((2, 1.0), (3, 1.0), (2, 0.5)):
        t.match(step((x, power, factor)), factor * power * A ** (power - 1))


@scenario("prepare", each=("param_grad", "per_sample_grad"), flavours=mutable)
def follows_a_weight_in_a_closure(t: Trial, op: str) -> None:
    s = t.build(SCALED)
    step, x = ug.prepare(getattr(ug, op), s.model, loss=with_weight_decay(s)), s.oracle.inputs[0]
    for weights in (A[:2], A[1:]):
        ug.assign(s.model, t.array(weights))
        t.match(step(s.x), {"w": (x.sum(0) if op == "param_grad" else x) + 2 * weights})
