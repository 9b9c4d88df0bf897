import numpy as np
import pytest

import unigrad as ug
from tests.diagnosis.networks import batch, network, steeper

X, Y = batch()


def verdicts(report):
    return {row["verdict"] for row in report.rows}


def with_rule(backend, factor, activation="tanh", seed=0, width=4):
    rule, nets = steeper(backend, factor), [network(backend, (4, width, 4), activation, seed + i) for i in range(2)]
    return ug.Functional(lambda nets, x: nets[1](rule(nets[0](x))), nets)


def test_a_right_float32_model_passes_and_is_unchanged(backend):
    model = network(backend, (4, 4, 4))
    before = ug.parameters(model).numpy().flatten()
    report = ug.check_grad(model, X, Y, loss="mse")
    assert report.ok
    assert verdicts(report) <= {"agrees", "unclear"}, str(report)
    np.testing.assert_array_equal(ug.parameters(model).numpy().flatten(), before)


def test_a_rule_that_is_one_percent_off_is_caught(backend):
    report = ug.check_grad(with_rule(backend, 1.01), X, Y, loss="mse")
    wrong = {name for row in report.rows if row["verdict"] == "wrong rule" for name in row["names"]}
    uphill = [row for row in report.rows if row["direction"] == "uphill"]
    assert not report.ok
    assert "input" in wrong
    assert "kink" not in str(report)
    assert [row["ok"] for row in uphill] == [False, False, False, True, True], str(report)


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 60), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("activation", "width"), [("tanh", 8), ("relu", 8), ("relu", 512)])
def test_over_seeds(activation, width, seeds):
    for seed in seeds:
        x, labels = np.random.default_rng(seed).standard_normal((32, 4), np.float32), np.arange(32) % 4
        for factor in (1.0, 1.01):
            model = with_rule("torch", factor, activation, seed, width)
            report = ug.check_grad(model, x, labels, loss="cross_entropy", seed=seed)
            assert report.ok == (factor == 1), f"{seed}: {report}"


def test_a_kink_is_told_from_a_wrong_rule(backend):
    def f(x):
        xp = ug.namespace(x)
        return xp.maximum(x, xp.zeros_like(x)) + xp.abs(x) + x

    x, rule = np.array([0, 1, -2, 0], np.float32), steeper(backend, 1.01)
    report = ug.check_grad(f, x, backend=backend)
    assert report.ok
    assert "kink" in verdicts(report), str(report)
    assert "wrong rule" in verdicts(ug.check_grad(lambda x: f(rule(x)), x, backend=backend))


def test_a_gradient_that_is_wrong_at_one_smooth_point_is_no_kink():
    import torch

    report = ug.check_grad(lambda x: torch.where(x == 0, 0, x), torch.tensor([0.0, 1.0]))
    assert "wrong rule" in verdicts(report)


def test_a_missing_part_of_the_gradient_is_caught():
    assert not ug.check_grad(lambda x: x.detach() * 2, X, backend="torch").ok
    assert not ug.check_grad(lambda x: x[0] + x[1].detach(), X, backend="torch").ok


def test_nan_never_passes():
    report = ug.check_grad(lambda x: (x * x).sum().sqrt(), np.zeros(3), backend="torch")
    assert (report.ok, verdicts(report)) == (False, {"NaN at a kink"})
    assert verdicts(ug.check_grad(lambda x: x.log(), -np.ones(3), backend="torch")) == {"not finite"}


def test_float64_complex_and_constant_functions():
    assert not ug.check_grad(steeper("torch", 1.0001), X.astype(float), backend="torch").ok
    assert ug.check_grad(lambda z: z.abs() ** 2 + z.imag, X + 1j * Y, backend="torch").ok
    assert ug.check_grad(lambda x: x * 0, X, backend="torch").ok


def test_empty_inputs_are_refused():
    with pytest.raises(ug.UnigradError, match="every floating array is empty"):
        ug.check_grad(lambda x: x * x, X[:0], backend="torch")


def test_a_weight_that_the_loss_reads_through_a_closure(backend):
    model = network(backend, (4, 4))
    weight = {
        "torch": lambda: model[0].weight,
        "tensorflow": lambda: model.layers[0].kernel.value,
        "mxnet": lambda: model[0].weight.data(),
        "jax": lambda: model.layers[0].kernel[...],
    }[backend]

    def loss(output):
        xp = ug.namespace(output)
        return xp.sum(output) + xp.sum(weight() * weight())

    report = ug.check_grad(model, X, loss=loss)
    assert report.ok, str(report)


def test_the_cost_does_not_grow_with_the_parameters():
    def passes(sizes):
        model, count = network("torch", sizes), []
        model.register_forward_hook(lambda *_: count.append(1))
        assert ug.check_grad(model, X, Y, loss="mse").ok
        return len(count)

    assert passes((4, *[256] * 8, 4)) <= 1.5 * passes((4, 4, 4))


def test_dropout_is_off_unless_asked_for_and_then_refused():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Dropout())
    assert ug.check_grad(model, X).ok
    with pytest.raises(ValueError, match="two passes gave different losses"):
        ug.check_grad(model, X, training=True)
