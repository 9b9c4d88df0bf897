"""Each planted fault is traced to its layer, and its cause is named."""

import numpy as np
import pytest

import unigrad as ug
from tests.porting.support import build, data, original

# Fault -> architecture, the torch original's first layer to differ going forward, or else backward, and the cause.
FAULTS = {
    "epsilon": ("cnn", "bn1", None, "epsilon is 1e-05 in the original and 0.001 in the port"),
    "padding": ("cnn", "stem", None, "pads one side more"),
    "reflect": ("cnn", "conv1", None, "padding mode is zeros in the original and reflect in the port"),
    "residual": ("cnn", "relu", None, "a residual connection is missing in the port"),
    "leaky": ("cnn", "relu", None, "the original applies ReLU and the port leaky ReLU of slope 0.01"),
    "pooling": ("cnn", "pool", None, "MaxPool2d in the original and AvgPool2d in the port"),
    "gelu": ("transformer", "fc2", None, "the exact GELU and the port the tanh approximation"),
    "heads": ("transformer", "attention.out_proj", None, "heads is 2 in the original and 4 in the port"),
    "reversed": ("lstm", "lstm.l0", None, "the values are the same, in another order"),
    "stop": ("cnn", None, "relu", "the port has a stop-gradient"),
    "frozen": ("cnn", None, "conv2", "frozen in the port"),
    "rule": ("cnn", None, "fc", "a wrong custom rule: the gradient of the port fails"),
    "untied": ("transformer", None, "head", "tied to those of 'embed' in the original, and untied in the port"),
}
ELSEWHERE = {
    "tensorflow": ("padding", "gelu", "stop", "frozen", "rule", "epsilon", "residual"),
    "mxnet": ("epsilon", "residual", "stop", "frozen", "untied", "rule"),
    "jax": ("padding", "gelu", "stop", "rule", "epsilon", "residual"),
}
# Where the port has no layer for the ReLU, the nearest one with weights is named.
WITHOUT_RELU = {"residual": {"fc", "pool"}, "stop": {"bn1"}}
CASES = [("torch", fault) for fault in FAULTS if fault != "padding"]
CASES += [
    pytest.param(port, fault, marks=[pytest.mark.slow] * (i > (0 if port == "jax" else 4)))
    for port, faults in ELSEWHERE.items()
    for i, fault in enumerate(faults)
]


@pytest.mark.parametrize(("port", "fault"), CASES)
def test_a_fault_is_traced_to_its_layer(port, fault):
    architecture, forward, backward, cause = FAULTS[fault]
    a = original("torch", architecture)
    x, y = data(architecture)
    report = ug.compare(a, ug.copy_weights(a, build(port, architecture, fault)), x, y, loss="cross_entropy")
    found = report.first_forward if forward else report.first_backward
    assert not report.ok
    assert forward or report.first_forward is None, str(report)
    allowed = {forward or backward} | (set() if port == "torch" else WITHOUT_RELU.get(fault, set()))
    assert found.partition(" (call")[0] in allowed, str(report)
    assert cause in report.cause, str(report)


def test_a_transposed_square_weight():
    a, b = original("torch", "cnn"), build("torch", "cnn")
    ug.assign(ug.copy_weights(a, b), {"fc.weight": a.fc.weight.T})
    report = ug.compare(a, b, data("cnn")[0])
    assert (report.first_forward, report.cause) == ("fc", "its weight is transposed in the port")


def test_weights_that_were_not_copied():
    report = ug.compare(original("torch", "lstm"), original("mxnet", "lstm", 1), data("lstm")[0])
    assert "copy_weights" in report.cause
    assert "lstm.l0" in f"{report.first_forward} {report.cause}"


def test_the_convention_at_a_kink_between_plain_functions():
    def f(x):
        return ug.namespace(x).abs(x)

    x = np.array([-1.5, 0.0, 2.5], np.float32)
    report = ug.compare(f, f, x, backend=("torch", "jax"))
    assert (report.ok, report.first_forward, report.first_backward) == (False, None, "input")
    assert "kink" in report.cause
    assert ug.compare(f, f, x + 0.25, backend=("torch", "jax")).ok


def test_the_convention_at_a_kink_is_traced_to_its_layer():
    import torch

    class Net(torch.nn.Module):
        def __init__(self, activation):
            super().__init__()
            self.first, self.second = torch.nn.Linear(3, 4, bias=False), torch.nn.Linear(4, 2)
            self.activation = activation

        def forward(self, x):
            return self.second(self.activation(self.first(x)))

    a, x = Net(torch.relu), np.array([[1, 2, 3], [0, 0, 0]], np.float32)
    report = ug.compare(a, ug.copy_weights(a, Net(lambda h: torch.maximum(h, torch.zeros_like(h)))), x)
    assert (report.first_forward, report.first_backward) == (None, "first")
    assert "exactly 0: a kink" in report.cause


def test_rounding_across_a_relu_is_no_fault():
    import torch

    def net(bias):
        layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.ReLU(), torch.nn.Linear(2, 1))
        return ug.assign(layers, np.array([0, 1, bias, 0, 1, 1, 0], np.float32))

    report = ug.compare(net(1e-8), net(-1e-8), np.ones((1, 1), np.float32))
    assert report.ok, str(report)
    assert "Rounding" in str(report)


def test_nan_is_never_agreement():
    def f(x):
        return ug.namespace(x).log(x)

    report = ug.compare(f, f, np.array([1.0, -1.0]), backend="torch")
    assert not report.ok
    assert "NaN in the original and the port" in report.cause


def test_the_tolerance_fits_the_dtype():
    def f(x):
        return x * x

    def g(x):
        return x * x * (1 + 1e-6)

    x = np.linspace(1, 2, 5)
    assert ug.compare(f, g, x.astype(np.float32), backend="torch").ok
    assert not ug.compare(f, g, x, backend="torch").ok
    assert ug.compare(f, g, x, backend="torch", tolerance=np.float32(1e-5)).ok


def test_one_wrong_element_among_many_counts():
    x, spoilt = np.ones(100_000, np.float32), np.ones(100_000, np.float32)
    spoilt[7] = 1.001
    assert not ug.compare(lambda x: x, lambda x: x * x.new_tensor(spoilt), x, backend="torch").ok


@pytest.mark.parametrize("port", [lambda x: x[:, :1], lambda x: (x, x), lambda x: x.T])
def test_outputs_of_another_form_differ(port):
    assert not ug.compare(lambda x: x, port, np.arange(4.0).reshape(2, 2), backend="torch").ok


def test_integer_outputs_must_be_equal(backend):
    def labelled(label):
        return lambda x, ids: (x * x, ids + label)

    inputs = np.ones(2, np.float32), np.array([100_000, 200_000], np.int32)
    assert ug.compare(labelled(0), labelled(0), inputs, backend=backend).ok
    assert ug.compare(labelled(0), labelled(1), inputs, backend=backend).first_forward == "integer output"
    report = ug.compare(labelled(0), lambda x, ids: x * x, inputs, backend=backend)
    assert report.ok
    assert "Integer outputs are compared only" in str(report)


def test_compare_runs_in_inference_mode_and_changes_nothing():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
    x = np.random.default_rng(0).standard_normal((16, 3))
    assert ug.compare(net, net, x).ok
    assert not ug.compare(net, net, x, training=True).ok
    assert net.training
    assert not net[1].running_mean.any()
    assert net[0].weight.grad is None
