import contextlib
import sys
import threading

import numpy as np
import pytest

import unigrad as ug
from tests.diagnosis.networks import batch, dense_names, network, steeper, stop

X, Y = batch()


def rows(report):
    return {row["layer"]: row for row in report.rows}


def test_layers_come_in_backward_order_with_their_norms(backend):
    model = network(backend, (4, 4, 4, 4))
    names, report = dense_names(model), ug.explain(model, X, Y, loss="mse")
    assert report.ok, str(report)
    assert [name for name in rows(report) if name in (*names, "input")] == [*names[::-1], "input"]
    for name, (_, gradient) in ug.layer_grad(model, X, Y, loss="mse", layers=names).items():
        own = ug.param_grad(model, X, Y, loss="mse", params=name).norm()
        assert rows(report)[name]["gradient_norm"] == pytest.approx(np.linalg.norm(gradient), rel=1e-5)
        assert rows(report)[name]["parameter_gradient_norm"] == pytest.approx(own, rel=1e-5)


def test_none_of_the_gradient_comes_through_a_detector(backend):
    resizer, detector = network(backend, (4, 4, 4)), network(backend, (4, 4, 4), seed=1)
    framework, cut = ug.load(backend), stop(backend)
    pause = {"torch": getattr(framework, "no_grad", None), "mxnet": backend == "mxnet" and framework.autograd.pause}
    number = {"tensorflow": lambda x: x.numpy(), "mxnet": lambda x: x.asscalar()}.get(backend, lambda x: x.item())

    def loss(resized, target):
        xp = ug.namespace(resized)
        with pause.get(backend, contextlib.nullcontext)():
            score = xp.mean(detector(resized) if backend in pause else cut(detector(resized)))
        mse = xp.mean((resized - target) * (resized - target))
        return (score / float(number(mse))) * mse

    report = ug.explain(resizer, X, Y, loss=loss)
    by = {
        "torch": ["no_grad", ".item()"],
        "mxnet": ["autograd.pause", ".asscalar()"],
        "jax": ["stop_gradient", ".item()"],
    }
    assert [found["by"] for found in report.cuts] == by.get(backend, ["stop_gradient", "NumPy"]), str(report)
    assert {found["file"] for found in report.cuts} == {__file__}
    assert report.cuts[0]["code"].startswith("with pause" if backend in pause else "score =")
    assert not report.ok
    assert report.findings[0].startswith(
        f"None of the gradient comes through 'detector': cut by {report.cuts[0]['by']}"
    )
    for name in dense_names(detector):
        assert rows(report)[f"detector.{name}"]["status"] == "cut"
        assert not rows(report)[f"detector.{name}"]["gradient_norm"]
    assert all(rows(report)[name]["parameter_gradient_norm"] > 0 for name in dense_names(resizer))


def test_an_image_resized_for_a_detector():
    import torch
    from torch import nn

    scaler, detector = (
        nn.Sequential(nn.Flatten(), nn.Linear(48, 1), nn.Sigmoid()),
        nn.Conv2d(3, 1, 3).requires_grad_(False),
    )
    image = torch.rand(1, 3, 4, 4)

    def loss(scale, target):
        resized = nn.functional.interpolate(image, size=int(4 + 4 * scale.item()))
        with torch.no_grad():
            score = detector(resized).mean()
        mse = nn.functional.mse_loss(scale, target)
        return (score / mse.item()) * mse

    report = ug.explain(scaler, image, torch.ones(1, 1), loss=loss)
    assert "None of the gradient comes through 'detector'" in report.findings[0]
    assert "no_grad" in report.findings[0]
    assert [cut["by"] for cut in report.cuts] == [".item()", "no_grad", ".item()"]
    assert report.details["gradient_norm"] > 0


def test_the_gradient_is_seen_to_pass_through_a_model_in_the_loss(backend):
    model, critic = network(backend, (4, 4, 4)), network(backend, (4, 4, 4), seed=1)
    report = ug.explain(model, X, loss=lambda output: critic(output))
    assert report.ok, str(report)
    assert rows(report)["critic"]["gradient_norm"] == pytest.approx(np.sqrt(X.size))
    assert rows(report)[f"critic.{dense_names(critic)[0]}"]["gradient_norm"] > 0
    assert sys.getprofile() is None


def test_a_cut_before_a_model_in_the_loss_is_a_dead_end(backend):
    model, critic, cut = network(backend, (4, 4, 4)), network(backend, (4, 4, 4), seed=1), stop(backend)
    report = ug.explain(model, X, loss=lambda output: critic(cut(output)) + output)
    assert "None of the gradient comes through 'critic'" in report.findings[0], str(report)


@pytest.mark.parametrize("way", ["stop", "argmax", "round", "numpy"])
def test_a_cut_is_named_with_its_line(backend, way):
    first, second = network(backend, (4, 4)), network(backend, (4, 4), seed=1)
    framework, cut = ug.load(backend), stop(backend)
    native = {"mxnet": getattr(framework, "nd", None), "jax": getattr(framework, "numpy", None)}.get(backend, framework)

    def pipeline(nets, x):
        h, xp = nets["first"](x), ug.namespace(x)
        if way == "argmax":
            h = x + xp.reshape(xp.astype(native.argmax(h, 1), xp.float32), (3, 1))  # argmax
        elif way == "numpy":
            h = xp.asarray(h.asnumpy() if backend == "mxnet" else np.asarray(h))  # numpy
        elif way == "round":
            h = native.round(h)  # round
        else:
            h = cut(h)  # stop
        return nets["second"](h)

    report = ug.explain(ug.Functional(pipeline, {"first": first, "second": second}), X)
    by = {"stop": "detach" if backend == "torch" else "stop_gradient", "numpy": "NumPy"}.get(way, way)
    assert [(cut["by"], cut["file"]) for cut in report.cuts] == [(by, __file__)], str(report)
    assert report.cuts[0]["code"].endswith(f"# {way}")
    if "stops at that cut" not in str(report):
        assert rows(report)[f"first.{dense_names(first)[0]}"]["status"] == "cut", str(report)
    assert not report.ok


def test_a_librarys_own_stop_gradient_is_no_cut(backend):
    assert ug.explain(network(backend, (4, 4)), X, np.arange(3), loss="cross_entropy").ok


def test_frozen_and_unused_layers_are_marked():
    import torch

    model = network("torch", (4, 4, 4))
    model[0].requires_grad_(False)
    assert ug.explain(model, X).ok
    model.spare = torch.nn.Parameter(torch.ones(2))
    report = ug.explain(model, X)
    assert (rows(report)["0"]["status"], rows(report)["spare"]["status"], report.ok) == ("frozen", "unused", False)
    assert rows(ug.explain(model, X, params="0"))["0"]["parameter_gradient_norm"] > 0


def test_a_vanishing_gradient_is_marked():
    report = ug.explain(network("torch", (4,) * 14, "sigmoid", scale=0.5), X)
    assert (rows(report)["24"]["status"], rows(report)["0"]["status"], report.ok) == ("", "vanishing", False)


@pytest.mark.parametrize("factor", [1e-170, 1e170, 1e308])
def test_an_extreme_gradient_is_neither_zero_nor_infinite(factor):
    report = ug.explain(lambda x: x * factor, np.zeros(2), backend="torch")
    assert rows(report)["input"]["gradient_norm"] / factor == pytest.approx(np.sqrt(2))
    assert report.ok
    assert "<svg" in report._repr_html_()


def test_a_thread_that_loads_data_hides_no_cut():
    loading, cut, stop_gradient = threading.Event(), threading.Event(), stop("tensorflow")

    class Image:
        def __array__(self, *args, **kwargs):
            loading.set()
            cut.wait(60)
            return X

    def f(x):
        loading.clear()
        cut.clear()
        loader = threading.Thread(target=lambda: np.asarray(Image()))
        loader.start()
        loading.wait(60)
        y = stop_gradient(x)
        cut.set()
        loader.join()
        return x + y

    assert [cut["by"] for cut in ug.explain(f, X, backend="tensorflow").cuts] == ["stop_gradient"]


def test_the_first_nan_is_marked(backend):
    nets = {"first": network(backend, (4, 4, 4)), "second": network(backend, (4, 4))}

    def pipeline(nets, x):
        h = nets["first"](x)
        return nets["second"](ug.namespace(x).sqrt(h - h))

    report = ug.explain(ug.Functional(pipeline, nets), X)
    (first,) = [row["layer"] for row in report.rows if row["status"] == "first NaN"]
    assert first.startswith("first")
    assert all(row["ok"] for row in report.rows if row["layer"].startswith("second"))
    assert "forward pass" not in str(report)


def test_a_custom_rule_is_no_cut(backend):
    rule = steeper(backend, 2.0)
    report = ug.explain(network(backend, (4, 4)), X, loss=lambda output: rule(output))
    assert report.ok, str(report)


def test_a_disconnected_call_points_to_explain_which_answers():
    def f(x):
        return x.detach() * 2

    with pytest.raises(ug.DisconnectedError, match=r"ug\.explain"):
        ug.input_grad(f, X, backend="torch")
    assert rows(ug.explain(f, X, backend="torch"))["input"]["note"].startswith("cut by detach at test_explain.py:")


def test_explain_changes_nothing_and_lets_the_models_error_through():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    critic = torch.nn.BatchNorm1d(4)
    ug.explain(model, X, loss=lambda output: critic(output + 1) * output)
    assert not model[1].running_mean.any()
    assert not critic.running_mean.any()
    assert "__call__" not in vars(torch.nn.BatchNorm1d)
    with pytest.raises(ZeroDivisionError):
        ug.explain(model, X, loss=lambda output: 1 / 0)
    assert sys.getprofile() is None
