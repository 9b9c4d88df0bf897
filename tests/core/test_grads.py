import copy
import pickle

import numpy as np
import pytest

import unigrad as ug
from tests.benchmarks.workload import native


def test_a_result_is_pickled_without_its_model(backend):
    array = native(backend).array
    x = np.array([[3, 4], [0, 0]], np.float32)
    rows = ug.per_sample_grad(ug.Functional(lambda p, x: p["w"] * x, {"w": array(x[:1] * 0)}), array(x))
    for result in (rows, rows.numpy(), copy.deepcopy(rows)):
        loaded = pickle.loads(pickle.dumps(result))
        np.testing.assert_array_equal(loaded.numpy().flatten(), x)
        assert (loaded.method, loaded.numpy().norm()) == (rows.method, 5)
    with pytest.raises(ug.UnigradError, match="pickled"):
        loaded.tree()


@pytest.fixture
def linear(backend):
    array = native(backend).array
    x = array(np.array([[3, 4], [0, 0]], np.float32))
    return ug.Functional(lambda p, x: p["w"] * x, {"w": array(np.array([[1, 2]], np.float32))}), x


def test_any_result_serves_as_values_and_as_a_vector(linear):
    model, x = linear
    clipped = ug.clipped_grad(model, x, max_norm=1.0)
    product = ug.hvp(model, x, loss=lambda y: y * y / 2, params="*", vector=clipped)
    np.testing.assert_allclose(product.numpy()["w"], [[9 * 0.6, 16 * 0.8]], rtol=1e-6)
    for values, expected in ((ug.parameters(model), [[1, 2]]), (clipped, [[0.6, 0.8]])):
        np.testing.assert_allclose(ug.parameters(ug.assign(model, values)).numpy()["w"], expected, rtol=1e-6)


@pytest.mark.parametrize("backend", ["tensorflow"])
def test_a_result_whose_norms_stayed_in_a_graph_still_converts(linear):
    model, x = linear
    clipped = ug.load("tensorflow").function(lambda x: ug.clipped_grad(model, x, max_norm=1.0))(x)
    np.testing.assert_allclose(clipped.numpy()["w"], [[0.6, 0.8]], rtol=1e-6)
