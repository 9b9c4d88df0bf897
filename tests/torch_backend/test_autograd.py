"""Faults that only torch can have."""

import pytest
import torch
from torch import nn

import unigrad as ug


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


class HostSquare(Square):
    @staticmethod
    def backward(ctx, cotangent):
        return torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy() * cotangent.detach().numpy())


@pytest.mark.parametrize("square", [Square.apply, HostSquare.apply])
def test_an_unrecorded_backward_rule_loses_no_term(square):
    x = torch.tensor([3.0])

    def model(x):
        return (square(x) + x).repeat(3)

    assert ug.jvp(model, x, torch.ones(1)).tolist() == [7, 7, 7]
    assert ug.jacobian(model, x).tolist() == [[7], [7], [7]]
    with pytest.raises(ug.UnsupportedError, match="Square"):
        ug.hvp(lambda x: square(x) + x**3, x, vector=torch.ones(1))


def test_a_parameter_hook_is_not_run():
    model = nn.Linear(1, 1, bias=False)
    model.weight.register_hook(torch.zeros_like)
    assert ug.param_grad(model, torch.tensor([[2.0]]))["weight"].item() == 2


def test_max_norm_leaves_the_weights():
    model = nn.Embedding(3, 2, max_norm=0.1)
    before = model.weight.detach().clone()
    rows = ug.per_sample_grad(model, torch.tensor([1, 2]))["weight"]
    assert rows.sum(2).tolist() == [[0, 2, 0], [0, 0, 2]]
    assert torch.equal(model.weight, before)


def test_parameters_computed_from_each_other_get_partial_derivatives():
    a = torch.tensor(2.0, requires_grad=True)
    grads = ug.param_grad(ug.Functional(lambda p, x: p["a"] * p["b"] * x, {"a": a, "b": 5 * a}), torch.tensor(1.0))
    assert (grads["a"].item(), grads["b"].item()) == (10, 2)


def test_an_input_made_by_the_model_is_a_constant():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 3)
    for graph in (False, True):
        assert ug.param_grad(model, model(torch.tensor([[2.0]])), create_graph=graph)["weight"].item() == 6


def test_a_compiled_function_can_be_pulled_through_again():
    layer = nn.Linear(2, 2)
    compiled, x = torch.compile(lambda x: layer(x).sin().square(), backend="aot_eager"), torch.randn(2)
    compiled(x.clone().requires_grad_()).sum().backward()
    expected = torch.autograd.functional.jacobian(lambda x: layer(x).sin().square(), x)
    torch.testing.assert_close(ug.jacobian(compiled, x), expected)
    torch.testing.assert_close(ug.jvp(compiled, x, torch.ones(2)), expected.sum(1))


def test_a_step_follows_shapes_that_depend_on_values():
    step = ug.prepare(ug.input_grad, lambda x: x[x > 0].mean())
    assert step(torch.tensor([1.0, -1, -1, -1])).tolist() == [1, 0, 0, 0]
    assert step(torch.tensor([1.0, 1, -1, -1])).tolist() == [0.5, 0.5, 0, 0]


def test_a_step_follows_values_that_leave_torch():
    step = ug.prepare(ug.input_grad, lambda x: x * torch.tensor(x.detach().tolist()))
    assert [step(torch.tensor([value])).item() for value in (2.0, 5.0)] == [2, 5]


def test_a_step_follows_a_replaced_parameter():
    model = nn.Linear(1, 1)
    step = ug.prepare(ug.input_grad, model)
    step(torch.ones(1))
    model.weight = nn.Parameter(torch.tensor([[7.0]]))
    assert step(torch.ones(1)).item() == 7


def test_torch_is_as_it_was_after_a_failure():
    before = torch.group_norm, torch.utils.checkpoint.CheckpointFunction.apply
    with pytest.raises(ZeroDivisionError):
        ug.input_grad(lambda x: 1 / 0, torch.ones(1))
    assert (torch.group_norm, torch.utils.checkpoint.CheckpointFunction.apply) == before
