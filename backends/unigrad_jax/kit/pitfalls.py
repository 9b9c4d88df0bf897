"""Checks that only JAX can meet."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx

import unigrad as ug
from unigrad.conformance.kit import Function
from unigrad.conformance.trial import Trial

W = np.array([2.0, -1])
X = np.array([[1.0, 2], [3, -1], [0.5, 4]])


class _Scale(nnx.Module):
    def __init__(self, w: Any) -> None:
        self.w = nnx.Param(w)

    def __call__(self, x: Any) -> Any:
        return x * self.w[...]


def _updated(model: Any) -> Any:
    twin = _Scale(0 * model.w[...])
    nnx.update(twin, nnx.state(model))
    return twin


def _target_network(make: Function, t: Trial) -> None:
    """The twin holds the model's own arrays and is a constant, while weight decay in the same loss counts."""
    model, x = _Scale(t.array(W)), t.array(X)
    target = make(model)

    def loss(output: Any) -> Any:
        return ((output - target(1.0)) ** 2).sum() / 2 + (model.w[...] ** 2).sum() / 2

    rows = (X * W - W) * X
    t.expect({"w": rows.sum(0) + W}, ug.param_grad, model, x, loss=loss)
    t.expect({"w": rows + W}, ug.per_sample_grad, model, x, loss=loss)
    t.expect({"w": (X * X).sum(0) + 1}, ug.hvp, model, x, loss=loss, params="*", vector=t.array([1, 1]))


def _bound_under_tf32(t: Trial) -> None:
    """TF32 would take the first of these numbers for 1."""
    x = t.array(np.repeat([1 + 2.0**-12, -0.5], 4 * 256).reshape(1, 8, 256))
    model = ug.Functional(lambda w, x: x @ w, t.array(np.ones((256, 256))))
    with jax.default_matmul_precision("tensorfloat32"):
        t.match(t.bind(ug.clipped_grad, model, max_norm=1.0)(x).sample_norms, np.array([256 * (2 + 2.0**-10)]))


EXTRAS: dict[str, Function] = {
    f"target_network_by_{name}": partial(_target_network, make)
    for name, make in {"clone": nnx.clone, "deepcopy": copy.deepcopy, "update": _updated}.items()
} | {"bound_under_tf32": _bound_under_tf32}
