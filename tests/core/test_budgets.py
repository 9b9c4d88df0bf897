"""The ways that calls take when memory is short, with the budgets made small."""

import numpy as np
import pytest
import torch
from torch import nn

import unigrad as ug
from unigrad.calls import gram
from unigrad.samples import methods


@pytest.fixture
def problem(monkeypatch):
    for module in (methods, gram):
        monkeypatch.setattr(module, "FULL_GRADIENT_BUDGET", 100)
    monkeypatch.setattr("unigrad.samples.gram._BLOCK", 1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 2)).double()
    x = torch.randn(11, 6, 20).double()
    rows = [torch.autograd.grad(model(sample).sum(), model.parameters()) for sample in x]
    return model, x, torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])


@pytest.mark.parametrize("method", ["factored", "vmap", "loop"])
def test_reductions_split_the_batch(problem, method):
    model, x, rows = problem
    torch.testing.assert_close(ug.per_sample_norm(model, x, method=method), rows.norm(dim=1))
    torch.testing.assert_close(ug.grad_gram(model, x, method=method), rows @ rows.T)
    torch.testing.assert_close(ug.grad_gram(model, x[:3], other=(x, None), method=method), rows[:3] @ rows.T)


def test_a_random_models_gram_matrix_comes_from_one_draw(problem):
    model, x, _ = problem
    products = ug.grad_gram(nn.Sequential(nn.Dropout(0.5), model), x, method="loop")
    torch.testing.assert_close(products, products.T)
    assert np.linalg.eigvalsh(products).min() > 0


def test_a_per_sample_jacobian_splits_the_batch(problem, monkeypatch):
    model, x, rows = problem
    monkeypatch.setattr(methods, "MAX_ROWS", 30)
    blocks = ug.jacobian(model, x, params="*", batched=True)
    assert blocks.method == "factored"
    torch.testing.assert_close(blocks.flatten().reshape(11, 12, -1).sum(1), rows)
