import numpy as np
import pytest

import unigrad as ug


@pytest.mark.parametrize("dtype", [np.longdouble, ">f8"])
def test_a_dtype_that_no_framework_has_becomes_float64(backend, dtype):
    gradient = ug.input_grad(lambda x: x * x, np.array([0.1, 2], dtype), backend=backend)
    assert (gradient.dtype, gradient.tolist()) == (np.float64, [0.2, 4])
