"""The right answers themselves, against closed forms."""

import numpy as np

from unigrad.conformance.case import Case, direction, floats
from unigrad.conformance.cases.factored import random_case
from unigrad.conformance.nets import Dense, Net
from unigrad.conformance.oracle import oracle
from unigrad.conformance.reference import hessian_product

LINEAR = Case("linear", Net(lambda m, x: m.fc(x), fc=Dense(4, 2)), (floats(3, 4),))


def test_finite_differences_match_the_closed_forms_of_a_linear_layer():
    o = oracle(LINEAR)
    (x,), kernel = o.inputs, o.weights[:8].reshape(4, 2)
    residual = x @ kernel + o.weights[8:] - o.targets
    rows = np.hstack([np.einsum("bi,bo->bio", x, residual).reshape(3, 8), residual])
    np.testing.assert_allclose(o.input_grad, residual @ kernel.T / 3, atol=1e-9)
    np.testing.assert_allclose(o.per_sample_grad, rows, atol=1e-8)
    np.testing.assert_allclose(o.param_grad, rows.mean(0), atol=1e-8)
    np.testing.assert_allclose(o.jacobian, np.einsum("ab,io->aobi", np.eye(3), kernel), atol=1e-9)
    np.testing.assert_allclose(o.batched_jacobian, [kernel.T] * 3, atol=1e-9)


def test_second_differences_match_a_closed_form():
    x, vector = np.array([0.5, 2.0]), direction(2)
    np.testing.assert_allclose(hessian_product(lambda x: np.sin(x).sum(), x, vector), -np.sin(x) * vector, atol=1e-7)


def test_draws_share_weights_that_all_differ_and_have_other_data():
    first, second = oracle(random_case(0), 0), oracle(random_case(0), 1)
    assert len(set(first.weights)) == first.weights.size
    np.testing.assert_array_equal(first.weights, second.weights)
    assert not np.allclose(first.per_sample_grad, second.per_sample_grad)
