"""A step that is being replayed still follows everything that a prepared call must."""

import numpy as np
import pytest

import unigrad as ug
from tests.benchmarks.workload import native
from unigrad.calls import prepare

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(4, 3), (3, 5)])
LABELS = np.array([0, 4, 2, 2], np.int32)


def expected(x, w, labels):
    """The sum of the samples' gradients."""
    odds = np.exp(x @ w)
    slopes = odds / odds.sum(1, keepdims=True) - np.eye(5)[labels.clip(0)]
    return x.T @ (slopes * (labels >= 0)[:, None])


@pytest.fixture
def replayed(backend):
    array = native(backend).array
    model = ug.Functional(lambda w, x: ug.namespace(x).matmul(x, w), array(W.copy()))
    step = ug.prepare(ug.clipped_grad, model, loss="cross_entropy", max_norm=1e6)
    for _ in range(2):
        step(array(X), array(LABELS))
    return model, lambda x, labels: step(array(x), array(labels)).numpy()["params"]


def test_it_takes_the_shortcut_and_follows_the_data(replayed, monkeypatch):
    monkeypatch.setattr(prepare, "Trail", None)  # The long way would now raise.
    labels = LABELS[::-1].copy()
    np.testing.assert_allclose(replayed[1](2 * X, labels), expected(2 * X, W, labels), atol=1e-5)


def test_it_follows_weights_shapes_and_labels_that_are_left_out(replayed):
    model, step = replayed
    model.params = ug.assign(model, {"params": -W}).params
    for x, labels in [(X, LABELS), (X, np.array([0, -100, 1, 1], np.int32)), (X[:3], LABELS[:3]), (X, LABELS)]:
        np.testing.assert_allclose(step(x, labels), expected(x, -W, labels), atol=1e-5)


def test_it_still_refuses(replayed):
    with pytest.raises(ug.UnigradError, match="got 5"):
        replayed[1](X, LABELS + 1)
    with pytest.raises(ug.UnigradError, match="sample 2"):
        replayed[1](X * np.array([[1], [1], [np.nan], [1]], np.float32), LABELS)
