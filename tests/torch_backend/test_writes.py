"""Models that write to their own weights: always, or once to initialise themselves."""

import copy
import warnings

import pytest
import torch
from torch import nn

import unigrad as ug
from unigrad_torch import private, weights


class Clamps(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(max=1)
        return super().forward(x)


class Replaces(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.clamp(max=1)
        return super().forward(x)


class Constrains(nn.Linear):
    @torch.no_grad()
    def constrain(self):
        self.weight.clamp_(max=1)

    def forward(self, x):
        self.constrain()
        return super().forward(x)


class ThroughNumpy(nn.Linear):
    def forward(self, x):
        values = self.weight.detach().numpy()
        values.clip(max=1, out=values)
        return super().forward(x)


class Divides(nn.Linear):
    """Each pass must start from the stored weight."""

    def forward(self, x):
        self.weight.detach().div_(5)
        return super().forward(x)


def hooked(*args, **options):
    def clamp(layer, inputs):
        layer.weight.data.clamp_(-1, 1)

    layer = nn.Linear(*args, **options)
    layer.register_forward_pre_hook(clamp)
    return layer


@pytest.mark.parametrize("kind", [Clamps, Replaces, Constrains, ThroughNumpy, Divides, hooked])
@pytest.mark.parametrize("memory", ["own", "shared with NumPy", "large and shared"])
def test_a_weight_that_forward_writes_to_is_put_back(kind, memory, monkeypatch):
    model, x = kind(1, 1, bias=False), torch.tensor([[2.0], [3.0]])
    nn.init.constant_(model.weight, 5)
    if memory != "own":
        model.weight.data = torch.from_numpy(model.weight.detach().numpy().copy())
        monkeypatch.setattr(weights, "_SMALL", 0 if "large" in memory else 100)
    step = ug.prepare(ug.input_grad, model)
    assert step(x).tolist() == step(x).tolist() == step(x).tolist() == [[1], [1]]
    assert ug.per_sample_grad(model, x, loss=torch.square).flatten().tolist() == [[8], [18]]
    assert model.weight.item() == 5


def test_a_bare_parameter_is_put_back():
    weight = torch.tensor([5.0])
    model = ug.Functional(lambda w, x: (weight.data.clamp_(max=1), w * x)[1], weight)
    assert ug.input_grad(model, torch.ones(1)).item() == 1
    assert weight.item() == 5


def test_weights_that_are_only_read_stay_where_they_are():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.LayerNorm(3), nn.LSTM(3, 3))
    addresses = [weight.data_ptr() for weight in model.parameters()]
    ug.param_grad(model, torch.ones(1, 2, 3), loss=lambda output: output[0])
    assert not any(map(private.shares_lazily, model.parameters()))
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


def test_a_nested_call_leaves_the_written_weight_for_the_outer_backward_pass():
    model = Clamps(1, 1, bias=False)
    nn.init.constant_(model.weight, 5)
    slope = ug.Functional(lambda net, x: ug.input_grad(lambda x: net(x) ** 2, x), model)
    twice = ug.Functional(lambda net, x: ug.input_grad(net, x, loss=torch.square), model)
    for outer in (slope, twice):
        assert ug.param_grad(outer, torch.tensor([[3.0]]))["weight"].item() == 12  # 4wx, at w = 1
    assert model.weight.item() == 5


def test_a_later_backward_pass_never_gets_the_weight_that_was_put_back():
    model, x = Clamps(1, 1, bias=False), torch.tensor([[3.0]], requires_grad=True)
    nn.init.constant_(model.weight, 5)
    slope = ug.input_grad(model, x, loss=torch.square, create_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        slope.backward()


class ActNorm(nn.Module):
    """Takes its scale from its first batch, and notes that in one of several places."""

    def __init__(self, note):
        super().__init__()
        self.scale, self.note, self.done, self.notes = nn.Parameter(torch.ones(3)), note, False, []
        self.register_buffer("flag", torch.tensor(False))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if not (self.done or self.notes or self.flag):
            if self.note != "buffers alone":
                self.scale.data.copy_(1 / x.abs().mean(0))
            self.mean.copy_(x.detach().mean(0))
            if self.note == "buffer":
                self.flag.fill_(True)
            elif self.note == "list":
                self.notes.append(True)
            else:
                self.done = True
        return (x - self.mean) * self.scale


FIRST_CALLS = {
    "input_grad": ug.input_grad,
    "per_sample_grad": ug.per_sample_grad,
    "factored": lambda model, x: ug.per_sample_grad(model, x, method="factored"),
    "prepared": lambda model, x: ug.prepare(ug.per_sample_norm, model)(x),
    "explain": ug.explain,
}


@pytest.mark.parametrize("call", FIRST_CALLS)
@pytest.mark.parametrize("note", ["attribute", "buffer", "buffers alone"])
@pytest.mark.parametrize("lazy", [False, True])
def test_a_layer_that_initialises_itself_does_so_from_the_whole_batch(note, call, lazy):
    model = nn.Sequential(ActNorm(note), nn.LazyLinear(2) if lazy else nn.Linear(3, 2))
    twin, x = copy.deepcopy(model[0]), torch.randn(4, 3)
    FIRST_CALLS[call](model, x)
    twin(x)
    torch.testing.assert_close(model[0].state_dict(), twin.state_dict())
    assert model[0].done == twin.done


def test_a_first_calls_rows_are_those_of_the_initialised_model():
    model, x = ActNorm("attribute"), torch.randn(4, 3)
    torch.testing.assert_close(ug.per_sample_grad(model, x)["scale"], x - x.mean(0))


def test_a_note_that_cannot_be_put_back_keeps_its_initialisation():
    model, x = ActNorm("list"), torch.randn(4, 3)
    twin = copy.deepcopy(model)
    ug.input_grad(model, x)
    twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_users_patches_and_warning_settings_survive(monkeypatch):
    calls, native = [], torch.group_norm

    def patched(*args):
        calls.append(args)
        return native(*args)

    monkeypatch.setattr(torch, "group_norm", patched)
    ug.input_grad(nn.GroupNorm(1, 2), torch.randn(1, 2, 3))
    assert torch.group_norm is patched
    assert len(calls) == 1

    def unbatched(x):  # `vmap` has no rule for this, and warns that it loops.
        return torch.histc(x.detach(), 2, -1, 1).sum() * x

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = ug.Functional(lambda w, x: w * unbatched(x), torch.ones(()))
        assert ug.per_sample_grad(model, torch.zeros(2, 3)).method == "factored"
        with pytest.raises(UserWarning, match="performance drop"):
            torch.vmap(unbatched)(torch.zeros(2, 3))


class Rotary(nn.Linear):
    """Keeps a table, and beside it the length that the table is for."""

    def __init__(self, as_buffer):
        super().__init__(1, 1)
        self.length = 0
        self.register_buffer("table", None) if as_buffer else setattr(self, "table", None)

    def forward(self, x):
        if self.length != x.shape[1]:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1])[:, None].cos()
        return super().forward(x) * self.table


@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize("op", [ug.param_grad, ug.per_sample_grad])
@pytest.mark.parametrize("prepared", [False, True])
def test_a_cached_table_and_its_length_stay_together(as_buffer, op, prepared):
    model = Rotary(as_buffer)
    call = ug.prepare(op, model) if prepared else lambda x: op(model, x)
    for length in (2, 3, 3, 4, 2):
        x, table = torch.ones(1, length, 1), torch.arange(length).cos()
        torch.testing.assert_close(call(x)["bias"].sum(), table.sum())
        twin = copy.deepcopy(model)
        torch.testing.assert_close(twin(x).flatten(), table * (model.weight + model.bias).flatten())
