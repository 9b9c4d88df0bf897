"""A new user's mistakes. Each gets the right result or one clear error, and the model is unchanged."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import unigrad as ug

from ..check import every, scenario
from ..trial import Subject, Trial
from .layers import MLP, NORMALISED
from .promises import FOUR, fails_cleanly

WRONG = (ValueError, TypeError)


def _labels(s: Subject, *labels: int) -> Any:
    return s.trial.array(np.array(labels))


# The words that the message must hold, the call, its targets and its options.
Mistake = tuple[str, Any, Any, dict[str, Any]]
_MISTAKES: dict[str, Callable[[Subject], Mistake]] = {
    "misspelt_parameter": lambda s: ("fc1.bais fc1.bias", ug.param_grad, None, {"params": "fc1.bais"}),
    "misspelt_in_a_list": lambda s: ("fc3", ug.param_grad, None, {"params": ["fc1", "fc3"]}),
    "misspelt_layer": lambda s: ("fc3 fc1", ug.layer_grad, None, {"layers": ["fc3"]}),
    "misspelt_output": lambda s: ("fc3 fc1", ug.input_grad, None, {"output": "fc3"}),
    "misspelt_loss": lambda s: ("crossentropy cross_entropy", ug.param_grad, s.y, {"loss": "crossentropy"}),
    "misspelt_method": lambda s: ("fast factored", ug.per_sample_grad, None, {"method": "fast"}),
    "misspelt_mode": lambda s: ("backward reverse", ug.jacobian, None, {"mode": "backward"}),
    "misspelt_backend": lambda s: ("pytorch torch", ug.input_grad, None, {"backend": "pytorch"}),
    "targets_without_loss": lambda s: ("loss", ug.param_grad, s.y, {}),
    "loss_without_targets": lambda s: ("targets", ug.param_grad, None, {"loss": "mse"}),
    "loss_returns_none": lambda s: ("None", ug.param_grad, None, {"loss": lambda output: None}),
    "loss_and_cotangent": lambda s: ("cotangent", ug.input_grad, s.y, {"loss": MLP.loss, "cotangent": s.x}),
    "cotangent_shape": lambda s: ("cotangent", ug.input_grad, None, {"cotangent": s.x}),
    "label_too_large": lambda s: ("7", ug.param_grad, _labels(s, 0, 7, 1), {"loss": MLP.loss}),
    "label_negative": lambda s: ("-1", ug.per_sample_grad, _labels(s, 0, -1, 1), {"loss": MLP.loss}),
    "targets_would_broadcast": lambda s: ("shape", ug.param_grad, s.trial.array(np.ones((3, 1))), {"loss": "mse"}),
    "batch_sizes_differ": lambda s: ("3 2", ug.per_sample_grad, _labels(s, 0, 1), {"loss": MLP.loss}),
    "batch_sizes_differ_in_the_loss": lambda s: ("3 2", ug.param_grad, _labels(s, 0, 1), {"loss": MLP.loss}),
    "wrt_out_of_range": lambda s: ("wrt 4", ug.input_grad, None, {"wrt": 4}),
    "chunk_size_zero": lambda s: ("chunk_size 0", ug.per_sample_grad, None, {"chunk_size": 0}),
    "max_norm_negative": lambda s: ("max_norm -1", ug.clipped_grad, None, {"max_norm": -1}),
    "vector_shape": lambda s: ("vector", ug.hvp, None, {"vector": s.trial.array([1, 2]), "params": "*"}),
}


@scenario("misuse", each=_MISTAKES, prepared=True)
def arguments(t: Trial, name: str) -> None:
    s = t.build(MLP)
    words, op, targets, options = _MISTAKES[name](s)
    t.refuses(WRONG, words, op, s.model, *((s.x,) if targets is None else (s.x, targets)), **options)


@scenario("misuse", prepared=True, quick="all")
def bad_label_in_a_later_batch(t: Trial) -> None:
    s = t.build(MLP)
    step = t.bind(ug.param_grad, s.model, loss=MLP.loss)
    t.match(step(s.x, s.y), s.named(s.oracle.param_grad))
    with t.raises(ValueError, "7"):
        step(s.x, _labels(s, 0, 7, 1))


@scenario("misuse", prepared=True)
def output_needs_a_loss(t: Trial) -> None:
    t.refuses(WRONG, "lambda", ug.input_grad, lambda x: {"logits": x * x}, t.array([1]))
    t.refuses(WRONG, "", ug.input_grad, lambda x: (x, x), t.array([1]), t.array([1]), loss="mse")


@scenario("misuse", each=("training", "update_state"), prepared=True)
def flag_on_a_bare_function(t: Trial, flag: str) -> None:
    t.refuses(WRONG, flag, ug.input_grad, t.ops.sin, t.array([1]), **{flag: True})


@scenario("misuse", prepared=True)
def no_parameters(t: Trial) -> None:
    t.refuses(WRONG, "Functional", ug.param_grad, t.ops.sin, t.array([1]))


@scenario("misuse", each=("per_sample_grad", "per_sample_norm", "grad_gram", "jacobian"), flavours=every, prepared=True)
def batch_statistics(t: Trial, op: str) -> None:
    s = t.build(replace(NORMALISED, training=True))
    options = {"batched": True} if op == "jacobian" else {}
    t.refuses(ValueError, "norm training=False", getattr(ug, op), s.model, s.x, training=True, **options)


@scenario("misuse", prepared=True)
def result_too_large(t: Trial) -> None:
    t.refuses((MemoryError, ValueError), "", ug.jacobian, t.ops.sin, t.array(np.zeros(2**21)))


@scenario("misuse", each=FOUR, flavours=every, prepared=True)
def interrupt(t: Trial, op: str) -> None:
    fails_cleanly(t, op, KeyboardInterrupt())


@scenario("misuse", flavours=every, prepared=True)
def threads(t: Trial) -> None:
    """Calls in different modes and with different selections overlap on one model."""
    s, training = t.build(NORMALISED), t.build(replace(NORMALISED, training=True))
    jobs: list[tuple[Any, dict[str, Any], Any]] = [
        (ug.input_grad, {}, s.oracle.input_grad),
        (ug.param_grad, {"params": "fc"}, s.named(s.oracle.param_grad, "fc")),
        (ug.per_sample_grad, {}, s.named(s.oracle.per_sample_grad)),
        (ug.param_grad, training.options, s.named(training.oracle.param_grad)),
    ]
    steps = [t.bind(op, s.model, loss="mse", **options) for op, options, _ in jobs]
    with t.unchanged(s.model), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda step: step(s.x, s.y), steps * 4))
    for result, (*_, expected) in zip(results, jobs * 4, strict=True):
        t.match(result, expected)
