"""Derivatives past the first, against finite differences of the plain call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import unigrad as ug


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x)


# Each takes a (2, 4, 4) input and a vector of 4.
FUNCTIONS = {
    "layer_norm": lambda x, v: F.layer_norm(x, (4,), v, v),
    "layer_norm with a bias alone": lambda x, v: torch.layer_norm(x, (4,), None, v),
    "rms_norm": lambda x, v: F.rms_norm(x, (4,), v),
    "group_norm": lambda x, v: F.group_norm(x, 2, v, v),
    "instance_norm": lambda x, v: F.instance_norm(x, weight=v, bias=v),
    "batch_norm": lambda x, v: F.batch_norm(x, None, None, v, v, training=True),
    "batch_norm at rest": lambda x, v: F.batch_norm(x, x.new_ones(4), x.new_full((4,), 2), None, v),
    "weight_norm": lambda x, v: torch._weight_norm(x, v.view(1, 1, 4), 2),
    "checkpointed attention": lambda x, v: checkpoint(attention, (x * v)[None], use_reentrant=False),
    "checkpointed norm": lambda x, v: checkpoint(lambda x: F.layer_norm(x, (4,), v), x, use_reentrant=True),
}
if hasattr(F, "linear_cross_entropy"):
    FUNCTIONS["chunked cross-entropy"] = lambda x, v: F.linear_cross_entropy(
        x[0], x[1] * v, torch.arange(4), options=nn.LinearCrossEntropyOptions()
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("prepared", [False, True])
def test_second_and_third_derivatives_along_a_line(name, prepared):
    torch.manual_seed(0)
    x, dx, v, dv, weights = draw(2, 4, 4), draw(2, 4, 4) / 4, draw(4), draw(4) / 4, draw(2, 4, 4)

    def line(t):
        return (FUNCTIONS[name](x + t * dx, v + t * dv).sin() * weights).sum()

    def call(op, function, *args, **options):
        return ug.prepare(op, function)(*args, **options) if prepared else op(function, *args, **options)

    h, zero, one = 1e-3, torch.zeros((), dtype=torch.float64), torch.ones((), dtype=torch.float64)
    f = {k: line(zero.clone().requires_grad_() + k * h).item() for k in range(-2, 3)}
    second, third = (f[1] - 2 * f[0] + f[-1]) / h**2, (f[2] - 2 * f[1] + 2 * f[-1] - f[-2]) / (2 * h**3)
    found = [
        call(ug.hvp, line, zero, vector=one),
        call(ug.input_grad, lambda t: ug.jvp(line, t, one), zero),
        call(ug.input_grad, lambda t: ug.hvp(line, t, vector=one), zero),
    ]
    assert [own.item() for own in found] == pytest.approx([second, second, third], rel=1e-4)


def test_the_unfused_batch_norm_moves_its_statistics_once():
    model, x = nn.BatchNorm1d(2, momentum=0.5), torch.tensor([[1.0, 2], [3, 6]])
    ug.input_grad(model, x, create_graph=True, update_state=True)
    assert model.running_mean.tolist() == [1, 2]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_unsound_rule_that_cannot_be_replaced_is_refused():
    traced = torch.jit.trace(lambda v: torch._weight_norm(v, v[:, :1], 0), torch.ones(1, 2))
    with pytest.raises(ug.UnsupportedError, match="WeightNorm"):
        ug.hvp(traced, torch.ones(1, 2), vector=torch.ones(1, 2))


def test_forward_mode_scales_by_frequency_as_reverse_mode_does():
    model = nn.Embedding(2, 1, scale_grad_by_freq=True)
    for mode in ("reverse", "forward"):
        rows = ug.jacobian(model, torch.tensor([1, 1, 0]), params="*", mode=mode)["weight"]
        assert rows.flatten().tolist() == [0, 0.5, 0, 0.5, 1, 0]
