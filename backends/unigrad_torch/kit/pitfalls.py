"""Checks that only torch can meet."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import unigrad as ug
from unigrad.conformance.kit import Function
from unigrad.conformance.trial import Trial, require

X = np.array([[1.0, 2], [3, 5]])


def _autocast_keeps_weight_gradients(t: Trial) -> None:
    """A pass without gradients would leave casts without history in autocast's cache."""
    x = t.array([[1, 2], [3, 4]])
    layer = nn.Linear(2, 1, device=x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        t.expect({"weight": np.array([[4, 6]]), "bias": np.array([2])}, ug.param_grad, layer, x)
        rows = {"weight": np.array([[[1, 2]], [[3, 4]]]), "bias": np.ones((2, 1))}
        t.expect(rows, ug.per_sample_grad, layer, x)
        layer(x).sum().backward()
    t.match(layer.weight.grad, np.array([[4, 6]]))


def _inference_tensor(t: Trial) -> None:
    with torch.inference_mode():
        x = t.array([1, 2, 3])
    t.expect(np.array([2, 4, 6]), ug.input_grad, lambda x: x * x, x)


def _meta_device(t: Trial) -> None:
    """torch has one CPU device. On "meta", anything made on the CPU or read on the host would raise."""
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)).to("meta")
    x = torch.empty(3, 4, device="meta")
    for op in (ug.input_grad, ug.param_grad, ug.per_sample_grad, ug.jacobian, ug.per_sample_norm, ug.grad_gram):
        result = t.bind(op, model)(x)
        for array in result.values() if isinstance(result, ug.Grads) else [result]:
            require(array.is_meta, f"{op.__name__} left the meta device for {array.device}")


def _values_pass_through_a_list(t: Trial) -> None:
    step = t.bind(ug.input_grad, lambda x: x * torch.tensor([row.sum() for row in x.detach()], device=x.device))
    for x in (X, 2 * X):
        t.match(step(t.array(x)), np.tile(x.sum(1), (2, 1)))


def _guarded_hook(t: Trial) -> None:
    def reversed_gradient(w: Any, x: Any) -> Any:
        y = w * x
        if y.requires_grad:
            y.register_hook(torch.neg)
        return y

    t.expect({"params": -X}, ug.per_sample_grad, ug.Functional(reversed_gradient, t.array([1, 1])), t.array(X))


def _cdist(t: Trial) -> None:
    points, rows = t.array(X), -X / np.linalg.norm(X, axis=1, keepdims=True)
    t.expect(rows[None, :, None], ug.jacobian, lambda x: torch.cdist(x, points), t.array([[0, 0]]), mode="reverse")


def _layer_norm_third_order(t: Trial) -> None:
    """With eps = 1, the first output for `(2s, 0)` is `s / sqrt(1 + s^2)`."""
    direction, one = t.array([2, 0]), t.array([1])

    def slope(s: Any) -> Any:
        return ug.jvp(lambda s: functional.layer_norm(s * direction, (2,), eps=1.0)[0], s, one)

    t.expect(np.array([-3 / 2**2.5]), ug.input_grad, slope, one)


def _weight_norm_hvp(t: Trial) -> None:
    """Of `2 * v[0] / |v|`, at `v = (3, 4)`."""
    x = t.array([[1, 0]])
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1, bias=False, device=x.device))
    ug.assign(layer, t.array([2, 3, 4]))
    name = "parametrizations.weight.original1"
    expected = {name: np.array([[-288 / 3125, 16 / 125 - 384 / 3125]])}
    t.expect(expected, ug.hvp, layer, x, params=name, vector=t.array([1, 0]))


def _call_within_a_checkpoint(t: Trial) -> None:
    """On a device, the backward pass would make that call again from another thread."""

    def force(x: Any) -> Any:
        return checkpoint(lambda x: ug.input_grad(torch.sin, x) ** 2, x, use_reentrant=False)

    t.expect(-np.sin(2 * X), ug.input_grad, force, t.array(X))


def _recurrent_layer_in_a_closure(t: Trial) -> None:
    """cuDNN has no backward pass in inference mode, and no second derivative. The answer is the CPU's."""
    x, on_host = t.array(X[:, None]), nn.LSTM(2, 3, num_layers=2, dropout=0.5).eval()
    layer = copy.deepcopy(on_host).to(x.device)
    on_host.double()
    reference = torch.tensor(X[:, None])
    jacobian = torch.autograd.functional.jacobian(lambda x: on_host(x)[0], reference)
    t.expect(jacobian.numpy(), ug.jacobian, lambda x: layer(x)[0], x)
    _, product = torch.autograd.functional.hvp(lambda x: on_host(x)[0].sum(), reference, reference)
    t.expect(product.numpy(), ug.hvp, lambda x: layer(x)[0], x, vector=x)


def _written_weight(t: Trial) -> None:
    x = t.array(X)
    layer = nn.Linear(2, 1, bias=False, device=x.device)
    nn.init.constant_(layer.weight, 6)

    def halve(layer: Any, inputs: Any) -> None:
        layer.weight.detach().div_(2)

    layer.register_forward_pre_hook(halve)
    t.expect(np.full((2, 2), 3), ug.input_grad, layer, x)
    t.expect({"weight": (6 * X.sum(1)[:, None] * X)[:, None]}, ug.per_sample_grad, layer, x, loss=torch.square)


def _bound_under_tf32(t: Trial) -> None:
    """TF32 would take the first of these numbers for 1."""
    x = t.array(np.repeat([1 + 2.0**-12, -0.5], 4 * 256).reshape(1, 8, 256))
    layer, matmul = nn.Linear(256, 256, bias=False, device=x.device), torch.backends.cuda.matmul
    step, before = t.bind(ug.clipped_grad, layer, max_norm=1.0), matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        norms = [step(x).sample_norms for _ in range(2)]
    finally:
        matmul.fp32_precision = before
    t.match(norms, [np.array([256 * (2 + 2.0**-10)])] * 2)


EXTRAS: dict[str, Function] = {
    "autocast": _autocast_keeps_weight_gradients,
    "inference_tensor": _inference_tensor,
    "meta_device": _meta_device,
    "values_pass_through_a_list": _values_pass_through_a_list,
    "guarded_hook": _guarded_hook,
    "cdist": _cdist,
    "layer_norm_third_order": _layer_norm_third_order,
    "weight_norm_hvp": _weight_norm_hvp,
    "call_within_a_checkpoint": _call_within_a_checkpoint,
    "recurrent_layer_in_a_closure": _recurrent_layer_in_a_closure,
    "written_weight": _written_weight,
    "bound_under_tf32": _bound_under_tf32,
}
