"""Which layer is which, and what happens where that is not clear."""

import numpy as np
import pytest
import torch
from torch import nn

import unigrad as ug
from tests.porting.support import build, data, original

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Chain(nn.Module):
    """Square layers, defined in one order and run in another."""

    def __init__(self, defined, run, needs_flag=False):
        super().__init__()
        self.run, self.needs_flag = run, needs_flag
        for name in defined:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x, flag=None):
        assert flag or not self.needs_flag
        for name in self.run:
            x = getattr(self, name)(x).tanh()
        return x


def refused(source, target, match, **options):
    before = ug.parameters(target).flatten()
    with pytest.raises(ug.UnigradError, match=match) as caught:
        ug.copy_weights(source, target, **options)
    assert torch.equal(ug.parameters(target).flatten(), before)
    return str(caught.value)


def test_execution_beats_definition_and_names():
    source, target = Chain("abc", "abc"), Chain("abc", "cab")
    assert ug.copy_weights(source, target) is target
    torch.testing.assert_close(target(X), source(X))


def test_an_unknown_order_is_an_error_that_inputs_or_a_mapping_settle():
    source, target = Chain("ab", "ab", True), Chain("xy", "yx", True)
    message = refused(source, target, "order of execution")
    assert all(f"'{name}'" in message for name in "abxy")
    for options in ({"inputs": (X.numpy(), True)}, {"mapping": {"a": "y"}}, {"mapping": {"a.weight": "y.weight"}}):
        target = Chain("xy", "yx", True)
        torch.testing.assert_close(ug.copy_weights(source, target, **options)(X, True), source(X, True))


def test_a_missing_layer_is_an_error_that_lists_the_candidates():
    source, target = Chain("abc", "abc"), Chain("xy", "xy")
    message = refused(source, target, "no clear one")
    assert all(f"'{name}'" in message for name in "abcxy")
    ug.copy_weights(source, target, mapping={"b": None})
    assert torch.equal(target.y.weight, source.c.weight)
    bigger = Chain("xyz", "xyz")
    kept = bigger.x.weight.clone()
    ug.copy_weights(target, bigger, mapping={None: ["x"]})
    assert torch.equal(bigger.x.weight, kept)
    assert torch.equal(bigger.z.bias, source.c.bias)


@pytest.mark.parametrize(
    ("mapping", "match"),
    [
        ({"aa": "0"}, "nearest names"),
        ({"a": "1"}, "one kind and shape"),
        ({"a": 0}, "dotted names"),
        ([("a", "0")], "must be a dict"),
        ({"a.weight": ("0.weight", (0, 0))}, "order of the 2 axes"),
        ({"a.weight": ("0.weight", (1, "0"))}, "order of the 2 axes"),
        ({"a": ("0", (1, 0))}, "only between two parameters"),
    ],
)
def test_a_wrong_mapping_is_refused(mapping, match):
    refused(Chain("a", "a"), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), match, mapping=mapping)


def test_a_bias_that_would_be_lost_is_refused_and_a_spare_one_is_zeroed():
    refused(nn.Linear(4, 2), nn.Linear(4, 2, bias=False), "only the source's has a bias")
    assert not ug.copy_weights(nn.Linear(4, 2, bias=False), nn.Linear(4, 2)).bias.any()


def test_a_layer_that_runs_twice_fills_two():
    source, target = Chain("a", "aa"), Chain("xy", "xy")
    torch.testing.assert_close(ug.copy_weights(source, target)(X), source(X))
    assert "untied in the port" in ug.compare(source, target, X).cause
    refused(Chain("xy", "xy"), source, "Tied weights need equal values")


def test_projections_are_told_apart_by_name_whatever_their_order():
    class Split(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.order = order
            self.k_proj, self.q_proj, self.v_proj = (nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            made = {name: getattr(self, f"{name}_proj")(x) for name in self.order}
            return made["q"] + 2 * made["k"] + 3 * made["v"]

    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(4, 12)

        def forward(self, x):
            q, k, v = self.qkv(x).chunk(3, -1)
            return q + 2 * k + 3 * v

    source = Split("kvq")
    for target in (Split("qkv"), Fused()):
        torch.testing.assert_close(ug.copy_weights(source, target)(X), source(X))
        assert ug.compare(source, target, X).ok
        torch.testing.assert_close(ug.copy_weights(target, Split("vkq"))(X), source(X))


def test_a_shortcut_may_run_before_or_after_the_main_path():
    class Bottleneck(nn.Module):
        def __init__(self, shortcut_first):
            super().__init__()
            self.shortcut_first = shortcut_first
            self.main = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 6), nn.BatchNorm1d(6))
            self.shortcut = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))

        def forward(self, x):
            return self.shortcut(x) + self.main(x) if self.shortcut_first else self.main(x) + self.shortcut(x)

    torch.manual_seed(0)
    source, target = Bottleneck(True), Bottleneck(False).eval()
    source(X)  # Gives each normalisation statistics of its own.
    torch.testing.assert_close(ug.copy_weights(source.eval(), target)(X), source(X))
    assert ug.compare(source, target, X).ok


def test_a_square_hand_written_weight_is_never_paired_by_shape():
    source, arrays = nn.Linear(4, 4), {"w": torch.zeros(4, 4), "b": torch.zeros(4)}
    target = ug.Functional(lambda p, x: x @ p["w"] + p["b"], arrays)
    refused(source, target, "no clear one")
    mapping = {"weight": ("w", (1, 0))}
    torch.testing.assert_close(ug.copy_weights(source, target, mapping=mapping)(X), source(X))
    assert ug.compare(source, target, X, mapping=mapping).ok


def test_an_immutable_target_comes_back_new():
    jnp = ug.load("jax").numpy
    source = nn.Linear(4, 3)
    target = ug.Functional(lambda p, x: x @ p["w"] + p["b"], {"w": jnp.zeros((4, 3)), "b": jnp.zeros(3)})
    np.testing.assert_allclose(ug.copy_weights(source, target)(X.numpy()), source(X).detach(), atol=1e-6)
    assert not target.params["w"].any()


def test_inputs_may_be_the_sources_own_arrays():
    jnp = ug.load("jax").numpy
    source = nn.Linear(4, 3, bias=False)
    target = ug.copy_weights(source, ug.Functional(lambda w, x: x @ w["w"], {"w": jnp.zeros((4, 3))}), inputs=X)
    np.testing.assert_array_equal(target.params["w"], source.weight.detach().T)


def test_a_source_without_weights_is_refused():
    refused(nn.LazyLinear(2), nn.Linear(4, 2), "not built yet")
    refused(nn.ReLU(), nn.Linear(4, 2), "has none")


def test_inputs_of_the_ports_own():
    a = original("torch", "cnn")
    b, (x, _) = ug.copy_weights(a, build("tensorflow", "cnn")), data("cnn")
    report = ug.compare(a, b, x, inputs_b=x.transpose(0, 2, 3, 1))
    assert report.ok
    assert report.rows[0]["original"] == "input"
    assert report.rows[0]["gradient"] is not None
    assert ug.compare(a, b, x, inputs_b=x.transpose(0, 3, 2, 1)).first_forward == "stem"
