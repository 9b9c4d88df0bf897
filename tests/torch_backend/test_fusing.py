"""`torch.compile` is used only where it works and wins."""

import pytest
import torch

import unigrad as ug
from unigrad.prepared import contest
from unigrad_torch import fusing


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(fusing, "SECONDS_BEFORE_COMPILING", 0)
    return ug.prepare(ug.input_grad, torch.sin)


def check(step):
    for x in torch.randn(4, 4):  # The first call is the trace.
        torch.testing.assert_close(step(x), x.cos())


def test_a_compiler_that_fails_is_done_without(step, monkeypatch):
    def missing(*args, **kwargs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", missing)
    check(step)


@pytest.mark.parametrize(("scale", "faster", "used"), [(1, True, True), (1, False, False), (1.1, True, False)])
def test_only_a_right_and_faster_form_is_kept(step, monkeypatch, scale, faster, used):
    calls = []

    def compiled(x):
        calls.append(x)
        return [True, scale * x.cos()]

    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compiled)
    monkeypatch.setattr(contest, "is_faster", lambda rival, incumbent: faster)
    check(step)
    assert len(calls) == (3 if used else 1)


@pytest.mark.slow
def test_the_real_compiler_takes_a_trace(monkeypatch):
    verdicts = iter([True])
    monkeypatch.setattr(fusing, "SECONDS_BEFORE_COMPILING", 0)
    monkeypatch.setattr(contest, "is_faster", lambda rival, incumbent: next(verdicts))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    step = ug.prepare(ug.per_sample_grad, model)
    for x in torch.randn(3, 5, 4):
        torch.testing.assert_close(step(x).flatten(), ug.per_sample_grad(model, x, method="loop").flatten())
    assert next(verdicts, None) is None


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_bad_index_never_reaches_compiled_code(monkeypatch, real):
    compile, runs = torch.compile, []

    def watched(function, **options):
        function = compile(function, **options) if real else function
        return lambda *tensors: runs.append(function(*tensors)) or runs[-1]

    monkeypatch.setattr(torch, "compile", watched)
    monkeypatch.setattr(fusing, "SECONDS_BEFORE_COMPILING", 0)
    monkeypatch.setattr(contest, "is_faster", lambda rival, incumbent: True)
    model, loss = torch.nn.Embedding(5, 3), torch.nn.functional.cross_entropy
    step, tokens, labels = ug.prepare(ug.param_grad, model, loss=loss), torch.tensor([4, 0]), torch.tensor([2, -100])
    (expected,) = torch.autograd.grad(loss(model(tokens), labels), model.weight)
    for _ in range(3):
        torch.testing.assert_close(step(tokens, labels)["weight"], expected)
    for bad in ((tokens + 1, labels), (tokens - 1, labels), (tokens, labels.abs())):
        with pytest.raises(IndexError):
            step(*bad)
    assert [bool(run[0]) for run in runs] == [True, True, False, False, False]
