"""The checker is tested: a backend with one planted fault must fail the checks that a sound one passes."""

import numpy as np
import pytest

import unigrad as ug
from unigrad import registry
from unigrad.conformance import gaps, load_kit, run
from unigrad.contract.backend import Backend


def after(method, change):
    """A fault that passes a backend method's result through `change`."""

    def plant(backend, monkeypatch):
        sound = getattr(type(backend), method)
        monkeypatch.setattr(type(backend), method, lambda *args, **options: change(sound(*args, **options), args))

    return plant


def pulling(change):
    def replace_pull(pullback, args):
        pull = pullback.pull
        pullback.pull = lambda cotangents: [change(g, args) for g in pull(cotangents)]
        return pullback

    return after("vjp", replace_pull)


def releasing(change):
    return after("release", lambda arrays, args: [change(array) for array in arrays])


def reused_buffer(backend, monkeypatch):
    buffers = {}
    releasing(lambda array: buffers.setdefault(array.shape, array.clone()).copy_(array))(backend, monkeypatch)


def stale_value(backend, monkeypatch):
    first = {}
    releasing(lambda array: first.setdefault(array.shape, array).clone())(backend, monkeypatch)


def touching(change):
    def touch(module, args):
        if hasattr(args[1], "norm") and hasattr(args[1], "train"):
            change(args[1])
        return module

    return after("adapt", touch)


def without_rules(backend, monkeypatch):
    tap = type(backend).tap
    monkeypatch.setattr(type(backend), "tap", lambda *args, **options: tap(*args, **options | {"rules": False}))


def failing_compiler(backend, monkeypatch):
    monkeypatch.setattr(type(backend), "compile", Backend.compile)


NORMALISED = "layer/batch_norm/input_grad@"
FAULTS = {
    "a tenth of a percent off": (pulling(lambda g, args: g * 1.001), "call/mlp/param_grad@", "should be"),
    "off in float64": (
        pulling(lambda g, args: g.float().double() * (1 + 1e-6)),
        "call/mlp_float64/input_grad@",
        "should be",
    ),
    "swapped rows": (releasing(lambda array: array[[1, 0, 2]]), "call/mlp/per_sample_grad@", "should be"),
    "reused buffer": (reused_buffer, "call/mlp/input_grad@", "should be"),
    "stale value": (stale_value, "call/mlp/input_grad@", "should be"),
    "wrong dtype": (releasing(lambda array: array.double()), "call/mlp/input_grad@", "float64"),
    "sparse result": (releasing(lambda array: array.to_sparse()), "call/mlp/input_grad@", "dense"),
    "history kept": (releasing(lambda array: array.requires_grad_()), "call/mlp/input_grad@", "history"),
    "moved statistic": (
        touching(lambda model: model.norm.running_mean.add_(1e-6)),
        NORMALISED,
        "running_mean",
    ),
    "cleared buffers": (touching(lambda model: model.zero_grad()), NORMALISED, ".grad"),
    "hook left behind": (
        touching(lambda model: model.fc.register_forward_hook(lambda *_: None)),
        NORMALISED,
        "hooks",
    ),
    "no rules": (without_rules, "layer/dense/per_sample_grad.factored@", "no factored rule"),
    "no compiler": (failing_compiler, "prepare/compiles/input_grad@", "Python again"),
    "quiet zero": (
        pulling(lambda g, args: 0 * args[2][0] if g is None else g),
        "promise/broken_path/stop_gradient.input_grad@",
        "should raise",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_torch_backend_fails(fault, monkeypatch):
    plant, check, complaint = FAULTS[fault]
    assert [result.status for result in run("torch", only=[check])] == ["pass"]
    plant(registry.get("torch"), monkeypatch)
    (result,) = run("torch", only=[check])
    assert result.status == "fail"
    assert result.detail.startswith("Mismatch") and complaint in result.detail


def test_a_slightly_wrong_value_fails_on_each_backend(backend, monkeypatch):
    releasing(lambda array: array * 1.001)(registry.get(backend), monkeypatch)
    flavour = load_kit(backend).flavours[0]
    only = [f"call/mlp/{op}@{flavour}" for op in ("input_grad", "per_sample_grad")]
    results = list(run(backend, full=True, only=only))
    assert [result.detail.split(":")[0] for result in results] == ["Mismatch"] * 2


def test_history_that_mxnet_recorded_fails(monkeypatch):
    def recorded(array):
        array.attach_grad()
        with ug.load("mxnet").autograd.record():
            return array * 1

    releasing(recorded)(registry.get("mxnet"), monkeypatch)
    (result,) = run("mxnet", only=["call/mlp/input_grad@"])
    assert "history" in result.detail


def test_a_tree_that_loses_a_parameter_fails_on_torch(monkeypatch):
    tree = ug.Grads.tree
    monkeypatch.setattr(ug.Grads, "tree", lambda grads: tree(grads)[1:])
    assert {result.detail.split(":")[0] for result in run("torch", only=["result/tree/"])} == {"Mismatch"}


def unsupported(*args, **options):
    raise ug.UnsupportedError("planted")


@pytest.mark.parametrize(
    ("listed", "behaviour", "status"),
    [
        (True, unsupported, "gap"),
        (True, None, "fail"),  # the entry is stale
        (True, lambda *args, **options: np.zeros((3, 4)), "fail"),  # a gap never excuses a wrong value
        (False, unsupported, "fail"),
    ],
)
def test_the_list_of_gaps_is_strict_on_torch(listed, behaviour, status, monkeypatch):
    monkeypatch.setattr(gaps, "GAPS", [gaps.Gap("torch", "^call/mlp/input_grad@", "planted")] if listed else [])
    if behaviour:
        monkeypatch.setattr(ug, "input_grad", behaviour)
    assert [result.status for result in run("torch", only=["call/mlp/input_grad@"])] == [status]
