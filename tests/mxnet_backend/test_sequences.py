import numpy as np
import pytest

import unigrad as ug

nd = ug.load("mxnet").nd
X = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_last_step_without_lengths(axis):
    value, gradient = ug.input_grad(lambda x: nd.SequenceLast(x, axis=axis), X, backend="mxnet", with_value=True)
    expected = np.zeros_like(X)
    np.moveaxis(expected, axis, 0)[-1] = 1
    np.testing.assert_array_equal(value.output, X.take(-1, axis))
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("operator", ["SequenceLast", "SequenceMask", "SequenceReverse"])
@pytest.mark.parametrize("lengths", [None, [2, 4]])
def test_against_finite_differences(operator, lengths):
    options = {"sequence_length": nd.array(lengths), "use_sequence_length": True} if lengths else {}
    assert ug.check_grad(lambda x: getattr(nd, operator)(x, **options), X, backend="mxnet").ok
