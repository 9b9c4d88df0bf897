"""Mistakes that the core refuses alike on every backend, each with words that lead to the fix."""

import numpy as np
import pytest
import torch

import unigrad as ug

MODEL, X, ONE_HOT = torch.nn.Linear(4, 3), np.ones((2, 4)), np.eye(3)[:2]
CE = {"loss": "cross_entropy"}


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ug.jacobian(MODEL, X, loss=torch.square), "jacobian takes .* got 'loss'"),
        (lambda: ug.jvp(MODEL, X, X, loss=torch.square), "got 'loss'"),
        (lambda: ug.per_sample_norm(MODEL, X, vector=ONE_HOT), "got 'vector'"),
        (lambda: ug.prepare(ug.jacobian, MODEL)(X, loss=torch.square), "got 'loss'"),
        (lambda: ug.input_grad(MODEL, X, ONE_HOT.astype(int), **CE), "floating probabilities"),
        (lambda: ug.input_grad(MODEL, X, ONE_HOT * [[1], [-100]], **CE), "not be negative, got -100"),
        (lambda: ug.input_grad(MODEL, X, np.array(["a", "b"]), **CE), "of numbers, got a NumPy array of <U1"),
        (lambda: ug.input_grad(MODEL, X.astype(int)), "Pass a floating array"),
        (lambda: ug.hvp(MODEL, X, vector=ug.parameters(MODEL)), r"params='\*'"),
    ],
)
def test_it_is_refused(mistake, words):
    with pytest.raises(ug.UnigradError, match=words):
        mistake()
