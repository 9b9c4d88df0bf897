"""One small classifier and its data, on any backend."""

import functools

import numpy as np
import pytest

import unigrad as ug
from unigrad import registry

LOSS = "cross_entropy"
_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((11, 12), np.float32), _rng.integers(3, size=11).astype(np.int32)
WEIGHTS = {
    "hidden": _rng.standard_normal((12, 10), np.float32) / 3,
    "out": _rng.standard_normal((10, 3), np.float32) / 3,
}

# For direct calls. JAX compiles each eager operation at its first use, which takes seconds for every new shape.
eager_backends = pytest.mark.parametrize(
    "backend", ["torch", "tensorflow", "mxnet", pytest.param("jax", marks=pytest.mark.slow)]
)


def native(backend, values, dtype=None):
    return registry.get(backend).from_numpy(values.copy(), dtype or values.dtype.name, None)


def host(backend, array):
    return registry.get(backend).to_numpy(array)


def forward(weights, x):
    xp = ug.namespace(x)
    return xp.matmul(xp.tanh(xp.matmul(x, weights["hidden"])), weights["out"])


def classifier(backend="torch", weights=WEIGHTS):
    return ug.Functional(forward, {name: native(backend, values) for name, values in weights.items()})


@functools.cache
def traced_classifier():
    """The one model whose traces conftest.py keeps from run to run."""
    return classifier()


def batches(size=4, x=X, y=Y):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def gradients(x=X, y=Y):
    """The classifier's per-sample gradients in closed form, one row for each sample."""
    hidden = np.tanh(x.astype(float) @ WEIGHTS["hidden"])
    odds = np.exp(hidden @ WEIGHTS["out"])
    error = odds / odds.sum(1, keepdims=True) - np.eye(3)[y]
    inner = error @ WEIGHTS["out"].T * (1 - hidden**2)
    products = np.einsum("bi,bj->bij", x, inner), np.einsum("bi,bj->bij", hidden, error)
    return np.concatenate([product.reshape(len(x), -1) for product in products], axis=1)


NORMS = np.linalg.norm(gradients(), axis=1)


def assert_close(got, expected):
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-4, atol=1e-5, strict=False)
    assert np.shape(got) == np.shape(expected)


def with_dropout(activation="Tanh", rate=0.1):
    """The classifier on torch, in training mode."""
    from torch import from_numpy, nn

    hidden, out = nn.Linear(12, 10, bias=False), nn.Linear(10, 3, bias=False)
    hidden.weight.data, out.weight.data = (from_numpy(WEIGHTS[name].T.copy()) for name in ("hidden", "out"))
    return nn.Sequential(hidden, getattr(nn, activation)(), nn.Dropout(rate), out)
