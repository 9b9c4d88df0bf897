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
