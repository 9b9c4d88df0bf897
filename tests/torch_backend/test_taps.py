"""Each way of using a parameter, against the native loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unigrad as ug


class Uses(nn.Module):
    def __init__(self, use, *shapes):
        super().__init__()
        self.use, self.weights = use, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.use(x, *self.weights)


class First(nn.Module):
    def __init__(self, layer, copies=1):
        super().__init__()
        self.layer, self.copies = layer, copies

    def forward(self, x):
        return self.layer(*[x] * self.copies)[0]


def tokens(x):
    return (x[..., 0].abs() * 7).long() % 9


def attention(x, w):
    heads = (x @ w).unflatten(-1, (2, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, attn_mask=(x[:, None, None, :, 0] > -9))


MODELS = {
    "weight on the left": lambda: Uses(lambda x, w: w @ x.mT, (7, 8)),
    "vector": lambda: Uses(lambda x, w: x @ w, (8,)),
    "batch of weights": lambda: Uses(lambda x, w: x.unsqueeze(1) @ w, (2, 8, 9)),
    "transposed": lambda: Uses(lambda x, w: x @ w.T + x @ w, (8, 8)),
    "reshaped and permuted": lambda: Uses(lambda x, w: x[:, None] @ w.view(8, 2, 5).permute(1, 0, 2), (8, 10)),
    "einsum over two axes": lambda: Uses(lambda x, w: torch.einsum("iot,bti->bo", w, x), (8, 9, 3)),
    "einsum with a summed axis": lambda: Uses(lambda x, w: torch.einsum("bti,io->bo", x, w), (8, 9)),
    "addmm": lambda: Uses(lambda x, w, b: torch.addmm(b, x.view(-1, 8), w).view(-1, 3, 9), (8, 9), (9,)),
    "bias of another shape": lambda: Uses(lambda x, w, b: torch.addmm(b, x.view(-1, 8), w), (8, 9), (1, 9)),
    "write to the output": lambda: Uses(lambda x, w, b: F.linear(x, w, b).relu_().mul(2), (9, 8), (9,)),
    "two weights multiplied": lambda: Uses(lambda x, v, w: x @ (v @ w), (8, 2), (2, 9)),
    "weight as the input": lambda: Uses(lambda x, v, w: x + F.linear(v, w), (3, 4), (8, 4)),
    "sliced": lambda: Uses(lambda x, w: x @ w[:8] + w[8], (9, 9)),
    "detached once": lambda: Uses(lambda x, w: (x @ w.detach()) @ w, (8, 8)),
    "negative indices": lambda: Uses(lambda x, w: w[tokens(x) - 4], (9, 8)),
    "lookup and head": lambda: Uses(lambda x, w: F.embedding(tokens(x), w, padding_idx=-1) @ w.t() / 4, (9, 8)),
    "same padding": lambda: nn.Conv1d(3, 4, 3, padding="same", dilation=2),
    "one image": lambda: Uses(lambda x, w: F.conv1d(x[0], w), (4, 3, 2)),
    "transposed convolution": lambda: nn.ConvTranspose1d(3, 4, 3, stride=2),
    "masked attention": lambda: Uses(attention, (8, 8)),
    "attention layer": lambda: First(nn.MultiheadAttention(8, 2, batch_first=True, add_bias_kv=True), 3),
    "deep LSTM": lambda: First(nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True, proj_size=4)),
    "GRU without biases": lambda: First(nn.GRU(8, 6, bias=False, batch_first=True)),
    "RNN": lambda: First(nn.RNN(8, 6, nonlinearity="relu", batch_first=True)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 9)),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True),
}  # fmt: skip


def loss(output):
    return output.sin().sum()


def native_rows(model, x):
    rows = [torch.autograd.grad(loss(model(sample[None])), list(model.parameters())) for sample in x]
    return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])


@pytest.mark.parametrize("name", MODELS)
def test_factored_calls_equal_the_loop(name):
    torch.manual_seed(0)
    model, x = MODELS[name]().double(), torch.randn(4, 3, 8).double()
    rows, options = native_rows(model, x), {"loss": loss, "method": "factored"}
    norms = rows.norm(dim=1)
    bound = norms.median().item()
    torch.testing.assert_close(ug.per_sample_grad(model, x, **options).flatten(), rows)
    torch.testing.assert_close(ug.per_sample_grad(model, x, loss=loss, method="vmap").flatten(), rows)
    torch.testing.assert_close(ug.prepare(ug.per_sample_norm, model, **options)(x), norms)
    torch.testing.assert_close(ug.grad_gram(model, x, **options), rows @ rows.T)
    clipped = ug.clipped_grad(model, x, max_norm=bound, **options).flatten()
    torch.testing.assert_close(clipped, (bound / norms).clamp(max=1) @ rows)


def test_a_huge_result_equals_the_closed_form():
    model, x = nn.Linear(600, 500, bias=False), torch.randn(4, 600)
    torch.testing.assert_close(ug.per_sample_grad(model, x)["weight"], x[:, None].expand(4, 500, 600))


def test_a_write_to_an_operand_is_never_a_wrong_gradient():
    def use(x, w):
        hidden = x * 1
        return hidden @ w + hidden.zero_()

    with pytest.raises(RuntimeError, match="inplace"):
        ug.per_sample_grad(Uses(use, (8, 8)), torch.randn(4, 8))


def test_backward_hooks_count_in_every_method():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    model[1].register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],))
    x = torch.randn(3, 2)
    torch.testing.assert_close(ug.per_sample_grad(model, x, loss=loss).flatten(), native_rows(model, x))


def test_a_penalty_has_per_sample_gradients():
    critic, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1, bias=False)), torch.randn(5, 3)
    penalty = ug.Functional(lambda net, x: ug.input_grad(net, x).square().sum(), critic)
    rows = []
    for sample in x:
        sample = sample.clone().requires_grad_()
        (slope,) = torch.autograd.grad(critic(sample).sum(), sample, create_graph=True)
        rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(slope.square().sum(), critic.parameters())]))
    torch.testing.assert_close(ug.per_sample_grad(penalty, x).flatten(), torch.stack(rows))


def test_no_vectorised_tensor_stays_in_the_model():
    class Remembers(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    model = Remembers(2, 2)
    ug.per_sample_grad(model, np.ones((3, 2)), method="factored")
    assert not hasattr(model, "last")


def test_samples_that_take_another_branch_stay_factored():
    model = Uses(lambda x, v, w: x @ v if x.sum() > 0 else x @ w, (8, 8), (8, 8))
    x = torch.rand(6, 8) * torch.tensor([1, 1, -1, 1, 1, 1])[:, None]
    for call in (ug.prepare(ug.per_sample_grad, model), lambda x: ug.per_sample_grad(model, x)):
        rows = call(x)
        assert rows.method == "factored"
        torch.testing.assert_close(rows["weights.0"], x.clamp(min=0)[:, :, None].expand(6, 8, 8))
        torch.testing.assert_close(rows["weights.1"], x.clamp(max=0)[:, :, None].expand(6, 8, 8))


@pytest.mark.parametrize("flatten", [lambda h: h.view(len(h), -1), lambda h: h.flatten(1)])
@pytest.mark.parametrize("writes", [False, True])
def test_the_changed_layout_of_images_does_not_show(flatten, writes):
    def use(x, w):
        hidden = F.conv2d(x, w)
        flat = flatten(hidden)
        return flatten(hidden) + flat.mul_(2) if writes else flat

    model, x = Uses(use, (3, 2, 2, 2)), torch.randn(4, 2, 3, 3)
    rows = native_rows(model, x)
    result = ug.per_sample_grad(model, x, loss=loss)
    assert result.method == ("loop" if writes else "factored")
    torch.testing.assert_close(result.flatten(), rows, rtol=1e-4, atol=1e-4)
    whole = ug.prepare(ug.param_grad, model, loss=loss)(x)["weights.0"]
    torch.testing.assert_close(whole.view(-1), rows.sum(0), rtol=1e-4, atol=1e-4)
