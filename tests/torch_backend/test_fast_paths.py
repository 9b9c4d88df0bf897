"""A trace and `vmap` compute the function that a plain call does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import unigrad as ug
from unigrad.prepared import contest
from unigrad_torch import settings

# Ways for a value to go past autograd's dispatcher.
LEAKS = {
    "tensor": lambda x: torch.tensor([x[0], x[1]]).sum(),
    "as_tensor": lambda x: torch.as_tensor([[x.sum()]]),
    "new_tensor": lambda x: x.new_tensor([x[0]]),
    "legacy constructor": lambda x: torch.Tensor([x[0]]),
    "list of indices": lambda x: torch.arange(9.0)[[x[0].long()] * 40].sum(),
    "tensor_split": lambda x: torch.tensor_split(torch.arange(9.0), x[:1].long())[0].sum(),
    "numpy": lambda x: float(np.sum(x.numpy())),
    "equal": lambda x: 1 + torch.equal(x, x.flip(0)),
    "new data": lambda x: (y := torch.zeros(2), setattr(y, "data", x))[0].sum(),
    "written constant": lambda x: torch.zeros(2).copy_(x).sum().item(),
    "caught": lambda x: caught(x),
}


def caught(x):
    try:
        return x[0].item()
    except Exception:
        return 0


@pytest.mark.parametrize("leak", LEAKS)
@pytest.mark.parametrize("source", ["input", "weight"])
def test_no_value_is_frozen_into_a_trace(leak, source):
    weight = torch.ones(2)
    model = ug.Functional(lambda w, x: x * LEAKS[leak]((x if source == "input" else w).detach()), weight)
    step = ug.prepare(ug.input_grad, model)
    for x in torch.tensor([[2.0, 2], [3, 1], [5, 4]]):
        weight.copy_(x)
        torch.testing.assert_close(step(x), torch.ones(2) * torch.as_tensor(LEAKS[leak](x)).sum())


def test_a_trace_may_read_constants():
    runs = []

    def model(x):
        runs.append(x)
        return x * torch.tensor([torch.arange(4).sum()]).item()

    step = ug.prepare(ug.input_grad, model)
    assert [step(torch.ones(1)).item() for _ in range(3)] == [6, 6, 6]
    assert len(runs) == 1
    assert (runs[0] + 1).item() == 2  # A tensor that outlives the trace still works.


def reseeded(x):
    torch.manual_seed(0)
    return F.dropout(x)


DRAWS = {
    "plain": F.dropout,
    "checkpointed": lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=True),
    "reseeded": reseeded,
    "own generator": lambda x: x * torch.rand(x.shape, generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_step_draws_as_plain_calls_do(name):
    x, step = torch.ones(40), ug.prepare(ug.input_grad, DRAWS[name])
    torch.manual_seed(0)
    step(x)
    for seed in (1, 2):
        torch.manual_seed(seed)
        DRAWS[name](own := x.clone().requires_grad_()).sum().backward()
        torch.manual_seed(seed)
        torch.testing.assert_close(step(x), own.grad)


class Asks(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(3, 3), nn.Linear(3, 1), act

    def forward(self, x):
        self.penalty = self.a(x).square().sum()
        return self.b(self.act(self.a(x)))


def reversed_if_recorded(z):
    if z.requires_grad:
        z.register_hook(torch.neg)
    return z


QUESTIONS = {
    "hook": reversed_if_recorded,
    "requires_grad": lambda z: z * (1 + z.requires_grad),
    "is_leaf": lambda z: z * (1 + z.is_leaf),
    "caught": lambda z: z * caught(z.detach()[0]),
    "grad_fn": lambda z: z * (1 + (z.grad_fn is None)),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_rows_are_the_native_loops_where_the_model_asks_autograd_and_the_loss_asks_the_model(name):
    model = Asks(QUESTIONS[name])
    step = ug.prepare(ug.per_sample_grad, model, loss=lambda y: y.sum() + model.penalty)
    for x in torch.randn(2, 4, 3):
        rows = [torch.autograd.grad(model(row).sum() + model.penalty, model.a.weight)[0] for row in x.split(1)]
        torch.testing.assert_close(step(x)["a.weight"], torch.stack(rows))


@pytest.mark.parametrize("p", [1, 2])
def test_the_jacobian_of_cdist(p):
    x, points = torch.randn(2, 3, 4), torch.randn(2, 5, 4)
    expected = torch.autograd.functional.jacobian(lambda x: torch.cdist(x, points, p), x)
    torch.testing.assert_close(ug.jacobian(lambda x: torch.cdist(x, points, p), x, mode="reverse"), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bound_holds_under_autocast(dtype):
    model, (x, y) = nn.Linear(64, 256, bias=False), (torch.randn(1, 16, 64), torch.randn(1, 16, 256))
    with torch.autocast("cpu", dtype):
        grads = ug.clipped_grad(model, x, y, loss="mse", max_norm=1e-3)
    assert grads["weight"].double().norm().item() == pytest.approx(1e-3, rel=1e-5)


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


def test_the_clipped_sum_is_multiplied_in_full_precision_where_tf32_is_on(tf32):
    reduced = []

    class Products(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in ("matmul", "__matmul__", "bmm"):
                reduced.append(bool(settings.reduced_matmuls()))
            return func(*args, **(kwargs or {}))

    step, x = ug.prepare(ug.clipped_grad, nn.Linear(32, 32, bias=False), max_norm=1.0), torch.randn(2, 3, 32)
    step(x)
    with Products():
        step(x)
    assert reduced == [False] * 3  # Two Gram matrices, and the sum.
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@pytest.mark.parametrize(
    ("found", "moved", "agrees"),
    [
        (lambda big, tiny: (big * (1 + 1e-6), tiny), 1, True),
        (lambda big, tiny: (big + 0.1 * (np.arange(big.size) == 0), tiny), 1, False),
        (lambda big, tiny: (big, 2 * tiny), 1, False),
        (lambda big, tiny: (big, 2 * tiny), -1, True),  # Rounding alone decides that array.
        (lambda big, tiny: (big, 1e3 * tiny), -1, False),
    ],
)
def test_a_second_compiler_must_agree_in_each_element_of_each_array(monkeypatch, found, moved, agrees):
    monkeypatch.setattr(contest, "is_faster", lambda *_: True)
    big, tiny = np.ones(100_000), np.full(3, 1e-9)
    assert (
        contest.wins(lambda: found(big, tiny), lambda: (big, tiny), lambda: (big, moved * tiny), np.asarray) == agrees
    )


def test_a_convolutions_output_has_its_own_strides():
    conv, x = nn.Conv2d(2, 2, 1), torch.randn(3, 2, 2, 2)
    model = ug.Functional(lambda conv, x: conv(x).as_strided((3,), (1,)), conv)
    rows = [torch.autograd.grad(model(row).sum(), conv.weight)[0] for row in x.split(1)]
    torch.testing.assert_close(ug.prepare(ug.per_sample_grad, model)(x)["weight"], torch.stack(rows))
    torch.testing.assert_close(ug.prepare(ug.param_grad, model)(x)["weight"], rows[0])


@pytest.mark.filterwarnings("ignore:.*backward hook")
@pytest.mark.parametrize("everywhere", [False, True])
def test_a_modules_backward_hook_runs_for_each_sample(everywhere):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2)
    expected = -ug.per_sample_grad(model, x)["0.bias"]
    register = (
        nn.modules.module.register_module_full_backward_hook if everywhere else model[1].register_full_backward_hook
    )
    with register(lambda layer, inputs, outputs: (-inputs[0],) if layer is model[1] else None):
        torch.testing.assert_close(ug.per_sample_grad(model, x)["0.bias"], expected)
