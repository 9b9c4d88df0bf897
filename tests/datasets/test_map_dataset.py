"""The local engine: what it reads, and what it stores."""

import io
import sys
import weakref

import numpy as np
import pytest
import zarr

import unigrad as ug

from .models import LOSS, NORMS, X, Y, assert_close, batches, classifier, forward, gradients, traced_classifier


def torch_loader():
    import torch

    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y).long()), 4)


def tensorflow_loader():
    return ug.load("tensorflow").data.Dataset.from_tensor_slices((X, Y)).batch(4)


def mxnet_loader():
    data = ug.load("mxnet").gluon.data
    return data.DataLoader(data.ArrayDataset(X, Y), 4)


def jax_loader():
    return (ug.load("jax").device_put(batch) for batch in batches())


LOADERS = {"torch": torch_loader, "tensorflow": tensorflow_loader, "mxnet": mxnet_loader, "jax": jax_loader}


def test_each_framework_streams_its_loader_with_the_short_last_batch(backend, tmp_path):
    model = classifier(backend)
    rows = ug.map_dataset(ug.per_sample_norm, model, LOADERS[backend](), out=tmp_path, loss=LOSS)
    assert_close(rows, NORMS)
    assert_close(zarr.open(tmp_path, mode="r")[:], NORMS)
    assert rows.read_only


def test_any_loader_feeds_any_model(backend, tmp_path):
    assert_close(
        ug.map_dataset(ug.per_sample_norm, traced_classifier(), LOADERS[backend](), out=tmp_path, loss=LOSS), NORMS
    )


def test_projections_equal_those_of_one_batch(backend, tmp_path):
    model, options = classifier(backend), {"loss": LOSS, "dim": 5, "seed": 3}
    rows = ug.map_dataset(ug.projected_grad, model, batches(3, X[:6], Y[:6]), out=tmp_path, **options)
    assert_close(rows, ug.projected_grad(classifier(), X[:6], Y[:6], **options))


def test_named_results_lie_side_by_side(tmp_path):
    rows = ug.map_dataset(ug.per_sample_grad, classifier(), batches(), out=tmp_path / "all", loss=LOSS)
    assert_close(rows, gradients())
    assert rows.attrs["unigrad"]["columns"] == [["hidden", [12, 10]], ["out", [10, 3]]]
    rows = ug.map_dataset(
        ug.per_sample_norm, traced_classifier(), batches(), out=tmp_path / "by", loss=LOSS, per_param=True
    )
    assert_close(rows[:, 1], np.linalg.norm(gradients()[:, 120:], axis=1))


def test_inner_products_with_a_fixed_batch(tmp_path):
    rows = ug.map_dataset(ug.grad_gram, classifier(), batches(), out=tmp_path, loss=LOSS, other=(X[:2], Y[:2]))
    assert_close(rows, gradients() @ gradients()[:2].T)


@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: [x], lambda x: {"x": x}, lambda x: (ug.batch_axis(x, 0), None)]
)
def test_jacobians_of_batches_without_targets(form, tmp_path):
    data = [form(x) for x, _ in batches()]
    rows = ug.map_dataset(ug.jacobian, lambda x: (x * x).sum(1), data, out=tmp_path, batched=True, backend="torch")
    assert_close(rows, 2 * X)


def test_an_empty_batch_adds_no_row(tmp_path):
    data = [(X[:0], Y[:0]), *batches(), (X[:0], Y[:0])]
    for _ in range(2):
        assert_close(ug.map_dataset(ug.per_sample_norm, traced_classifier(), data, out=tmp_path, loss=LOSS), NORMS)


def test_a_lazy_model_is_built_by_the_first_batch(tmp_path):
    import torch

    model = torch.nn.LazyLinear(3)
    rows = ug.map_dataset(ug.per_sample_norm, model, batches(), out=tmp_path, loss=LOSS, params="weight")
    assert_close(rows, ug.per_sample_norm(model, X, Y, loss=LOSS, params="weight"))


def test_the_model_is_traced_once_for_each_shape(tmp_path):
    def passes(count):
        seen = []
        model = ug.Functional(lambda weights, x: seen.append(1) or forward(weights, x), classifier().params)
        ug.map_dataset(ug.per_sample_norm, model, [(X, Y)] * count, out=tmp_path / str(count), loss=LOSS)
        return len(seen)

    assert passes(5) == passes(1)


def test_memory_is_flat(tmp_path, monkeypatch):
    """Batches are let go at once, and rows as soon as they pass a bound, however fast they come."""
    monkeypatch.setattr("unigrad.datasets.store._MOST_PENDING_BYTES", 5 * 44)
    monkeypatch.setattr("unigrad.datasets.store._WORK_PER_SAVE", 1e9)
    seen, held, unsaved = [], [], []

    def data():
        for count in range(30):
            x = X.copy()
            seen.append(weakref.ref(x))
            held.append(sum(reference() is not None for reference in seen))
            unsaved.append(count and count - zarr.open(tmp_path, mode="r").shape[0] // len(X))
            yield x, Y

    assert_close(
        ug.map_dataset(ug.per_sample_norm, traced_classifier(), data(), out=tmp_path, loss=LOSS), np.tile(NORMS, 30)
    )
    assert max(held) <= 3 and max(unsaved) < 5


def test_the_progress_bar_shows_on_a_terminal_only(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for is_terminal in (False, True):
        stream = io.StringIO()
        stream.isatty = lambda answer=is_terminal: answer
        monkeypatch.setattr(sys, "stderr", stream)
        ug.map_dataset(ug.per_sample_norm, traced_classifier(), batches(), out=tmp_path / str(is_terminal), loss=LOSS)
        assert "3/3" in stream.getvalue() if is_terminal else not stream.getvalue()


def test_rows_of_another_shape_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"one shape, \(12,\), but this batch's have \(5,\)"):
        ug.map_dataset(ug.jacobian, lambda x: x.sum(1), [X, X[:, :5]], out=tmp_path, batched=True, backend="torch")
    assert zarr.open(tmp_path, mode="r").shape == X.shape


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"op": ug.input_grad}, "one row for each sample, got 'input_grad'"),
        ({"op": ug.grad_gram}, "only with other="),
        ({"op": ug.grad_gram, "other": X}, "other must be a pair"),
        ({"op": ug.jacobian}, "only with batched=True"),
        ({"op": ug.projected_grad}, "needs dim="),
        ({"with_value": True}, "cannot honour with_value"),
        ({"los": LOSS}, "got 'los'"),
        ({"engine": "dask"}, "engine must be one of"),
        ({"workers": 2}, "is for engine='ray'"),
        ({"engine": "ray", "workers": 0}, "positive integer"),
        ({"batches": X}, r"pass \[\(inputs, targets\)\]"),
        ({"batches": 3}, "got a int"),
        ({"batches": iter(())}, "it is empty"),
        ({"batches": [(X, X, Y)]}, "tuple of length 3"),
        ({"out": None}, "path of a folder"),
        ({"out": "s3://bucket/rows"}, "path of a folder"),
    ],
)
def test_bad_arguments(changes, message, tmp_path):
    good = {"op": ug.per_sample_norm, "model": traced_classifier(), "batches": batches(), "out": tmp_path, "loss": LOSS}
    with pytest.raises(ug.UnigradError, match=message):
        ug.map_dataset(**good | changes)
    assert_close(ug.map_dataset(**good), NORMS)


@pytest.mark.parametrize(("package", "engine", "extra"), [("zarr", "local", "dataset"), ("ray", "ray", "ray")])
def test_a_missing_extra_is_named(package, engine, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        ug.map_dataset(ug.per_sample_norm, traced_classifier(), batches(), out=tmp_path, engine=engine, loss=LOSS)
