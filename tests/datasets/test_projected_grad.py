import numpy as np
import pytest

import unigrad as ug
from tests.benchmarks import workload
from unigrad.calls import projection
from unigrad.samples.factors import Factored

from .models import LOSS, WEIGHTS, X, Y, assert_close, classifier, eager_backends, forward, gradients, host, native

# Stored projections stay comparable only while these stay as they are.
PINNED = [[-0.116525, -0.948771, -0.047389, 2.745761], [1.772654, -0.257722, -0.321352, -1.451473]]


def project(model, x=X, y=Y, **options):
    return ug.projected_grad(model, x, y, loss=LOSS, **({"dim": 4} | options))


def test_the_projection_is_the_same_on_every_backend_and_in_every_release(backend):
    step = ug.prepare(ug.projected_grad, classifier(backend), loss=LOSS, dim=4)
    assert_close(step(X[:2], Y[:2]), PINNED)
    assert_close(step(X[1:2], Y[1:2]), PINNED[1:])


@pytest.mark.parametrize("kind", ["cnn", pytest.param("transformer", marks=pytest.mark.slow)])
@eager_backends
def test_methods_chunks_and_prepare_agree(backend, kind):
    work = workload.load(backend, kind, "tiny")
    options = {"dim": 3, "loss": LOSS}
    step = ug.prepare(ug.projected_grad, work.model, method="factored", **options)
    expected = host(backend, ug.projected_grad(work.model, work.x, work.y, method="loop", chunk_size=2, **options))
    assert np.abs(expected).min() > 0
    assert_close(host(backend, step(work.x, work.y)), expected)
    assert_close(host(backend, step(work.x, work.y)), expected)


@pytest.mark.parametrize("method", ["factored", "vmap", "loop"])
@eager_backends
def test_direct_calls_give_the_same_by_every_method(backend, method):
    model = classifier(backend)
    assert_close(project(model, X[:2], Y[:2], method=method), PINNED)


@pytest.mark.parametrize("dominant", [None, "hidden", "out"])
def test_inner_products_are_kept_as_by_a_gaussian_projection(dominant):
    """Each layer's gradient has rank one here, and selecting one is the extreme of it dominating the norm."""
    model, dim = classifier(), 6
    rows = gradients()[:, {None: slice(None), "hidden": slice(120), "out": slice(120, None)}[dominant]]
    exact = rows @ rows.T
    projected = np.array([project(model, dim=dim, seed=seed, params=dominant) for seed in range(250)])
    errors = projected @ projected.swapaxes(1, 2) - exact
    gaussian = (np.outer(exact.diagonal(), exact.diagonal()) + exact**2) / dim
    assert np.abs(errors.mean(0) / np.sqrt(gaussian / len(errors))).max() < 4.5
    assert 0.7 < ((errors**2).mean(0) / gaussian).mean() < 1.25


def test_selections_add_up_and_seeds_differ():
    model = classifier()
    assert_close(project(model, params="hidden") + project(model, params="out"), project(model))
    assert np.abs(project(model, seed=1) - project(model)).min() > 1e-4


@eager_backends
def test_large_gradients_are_never_formed(backend, monkeypatch):
    formed, full = [], Factored.full
    monkeypatch.setattr(Factored, "full", lambda self, b: formed.append(self.layout.size) or full(self, b))
    project(classifier(backend), method="factored")
    assert formed == [WEIGHTS["out"].size]  # Under eight times `dim`.


def test_a_nan_stays_in_its_row_and_an_unused_parameter_adds_nothing():
    x = X.copy()
    x[3, 0] = np.nan
    got = project(classifier(weights=WEIGHTS | {"unused": np.ones((9, 9), np.float32)}), x)
    assert np.isnan(got[3]).all()
    assert_close(np.delete(got, 3, 0), np.delete(project(classifier()), 3, 0))


@eager_backends
def test_an_empty_batch(backend):
    got = project(classifier(backend), X[:0], Y[:0])
    assert (got.shape, got.dtype) == ((0, 4), np.float32)


@pytest.mark.parametrize(("dtype", "result", "tolerance"), [("float64", "float64", 1e-5), ("float16", "float32", 1e-2)])
@eager_backends
def test_dtypes(backend, dtype, result, tolerance):
    model = ug.Functional(forward, {name: values.astype(dtype) for name, values in WEIGHTS.items()})
    got = project(model, X[:2], Y[:2], backend=backend)
    assert got.dtype == result
    np.testing.assert_allclose(got, PINNED, atol=tolerance)


def test_a_complex_gradient_counts_as_pairs_of_real_numbers():
    """The gradient is `x`, and with so large a `dim` no two entries share a sum."""
    x = (X[:3, :2] + 1j * X[:3, 2:4]).astype(np.complex64)
    model = ug.Functional(lambda w, x: (w * x.conj()).real, native("torch", np.ones(2, np.complex64)))
    got = ug.projected_grad(model, x, dim=1000)
    assert_close(got @ got.T, (x @ x.conj().T).real)


def test_tables_made_inside_a_trace_do_not_outlive_it():
    import jax
    import tensorflow as tf

    for name, compile_ in (("jax", jax.jit), ("tensorflow", tf.function)):
        projection._cached.cache_clear()
        model, x, y = classifier(name), native(name, X[:2]), native(name, Y[:2])
        assert_close(compile_(lambda x, y, model=model: project(model, x, y))(x, y), PINNED)
        assert_close(compile_(lambda x, y, model=model: project(model, x, y, method="vmap"))(x, y), PINNED)


def test_the_cache_is_bounded():
    for seed in range(2 * projection.CACHE_SIZE):
        project(classifier(), seed=seed)
    assert projection._cached.cache_info().currsize == projection.CACHE_SIZE


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"dim": 0}, ValueError, "dim must be an integer of at least 1, got 0"),
        ({"dim": 2.0}, TypeError, "dim must be an integer"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"seed": -1}, ValueError, "at least 0"),
        ({"dim": 10**14}, MemoryError, "Lower dim"),
    ],
)
def test_bad_arguments(options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        project(classifier(), **options)
    assert isinstance(caught.value, ug.UnigradError)
