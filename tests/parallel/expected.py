"""A linear classifier, and what each call must give for it in closed form. Its weight is `(inputs, classes)`."""

import numpy as np

import unigrad as ug

LOSS, MAX_NORM = "cross_entropy", 2.0
_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((8, 6), np.float32), _rng.integers(4, size=8).astype(np.int32)
WEIGHT = _rng.standard_normal((6, 4), np.float32) / 2

CALLS = {
    ug.input_grad: {},
    ug.param_grad: {},
    ug.per_sample_grad: {},
    ug.per_sample_norm: {},
    ug.clipped_grad: {"max_norm": MAX_NORM},
    ug.grad_gram: {},
    ug.projected_grad: {"dim": 3},
}


def expected(op, x, y, weight=WEIGHT, name=None, transposed=False):
    """The result, flattened if it is a `Grads`. The projection needs the parameter's name and layout."""
    odds = np.exp(x.astype(float) @ weight)
    error = odds / odds.sum(1, keepdims=True) - np.eye(4)[y]
    rows = np.einsum("bi,bj->bji" if transposed else "bi,bj->bij", x, error)
    if op is ug.projected_grad:
        return _projected(rows, name)
    rows = rows.reshape(len(x), -1)
    norms = np.linalg.norm(rows, axis=1)
    return {
        ug.input_grad: error @ weight.T / len(x),
        ug.param_grad: rows.mean(0),
        ug.per_sample_grad: rows,
        ug.per_sample_norm: norms,
        ug.clipped_grad: np.minimum(1, MAX_NORM / norms) @ rows,
        ug.grad_gram: rows @ rows.T,
    }[op]


def _projected(rows, name):
    """On one device, of a function whose gradient is its input."""
    model = ug.Functional(lambda weights, x: weights[name] * x, {name: np.zeros(rows.shape[1:], np.float32)})
    return ug.projected_grad(model, rows, method="loop", backend="torch", **CALLS[ug.projected_grad])


def flat(result):
    return result.flatten() if isinstance(result, ug.Grads) else result


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
