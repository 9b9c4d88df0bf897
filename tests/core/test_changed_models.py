"""A step follows its model through changes that leave every shape as it was."""

import numpy as np
import pytest

import unigrad as ug
from tests.benchmarks.workload import native
from unigrad import registry

X = np.array([[1.0], [2.0]], np.float32)


def torch_chain():
    from torch import nn

    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    return model, lambda: model.__setitem__(1, nn.Linear(1, 1, bias=False))


def keras_chain():
    import keras

    def replace():
        model.pop()
        model.add(keras.layers.Dense(1, use_bias=False))

    model = keras.Sequential([keras.Input((1,)), *(keras.layers.Dense(1, use_bias=False) for _ in range(2))])
    return model, replace


def module_chain():
    import tensorflow as tf

    class Chain(tf.Module):
        def __init__(self):
            self.scales = [tf.Variable([[1.0]]), tf.Variable([[1.0]])]

        def __call__(self, x):
            return x @ self.scales[0] @ self.scales[1]

    model = Chain()
    return model, lambda: model.scales.__setitem__(1, tf.Variable([[1.0]]))


def gluon_chain():
    nn = ug.load("mxnet").gluon.nn

    def dense():
        layer = nn.Dense(1, in_units=1, use_bias=False)
        layer.initialize()
        return layer

    class Chain(nn.Block):
        def forward(self, x):
            return self.last(self.first(x))

    model = Chain()
    model.first, model.last = dense(), dense()
    return model, lambda: setattr(model, "last", dense())


def nnx_chain():
    from flax import nnx

    def dense():
        return nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))

    model = nnx.Sequential(dense(), dense())
    return model, lambda: model.layers.__setitem__(1, dense())


CHAINS = [
    ("torch", torch_chain),
    ("tensorflow", keras_chain),
    ("tensorflow", module_chain),
    ("mxnet", gluon_chain),
    ("jax", nnx_chain),
]


@pytest.mark.parametrize(("backend", "chain"), CHAINS)
def test_a_replaced_layer(backend, chain):
    model, replace = chain()
    step, x = ug.prepare(ug.param_grad, model), native(backend).array(X)
    for last in (3, 5, 7):
        ug.assign(model, np.array([2.0, last]))
        for _ in range(3):
            np.testing.assert_allclose(step(x).numpy().flatten(), [last * X.sum(), 2 * X.sum()], rtol=1e-6)
        replace()


def test_a_torch_layer_without_weights_is_replaced_and_a_weight_is_pruned():
    import torch
    from torch.nn.utils import prune

    model, x = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Identity()), torch.zeros(1, 2)
    step = ug.prepare(ug.input_grad, ug.assign(model, np.array([1.0, 4])))
    assert step(x).tolist() == step(x).tolist() == [[1, 4]]
    model[1] = torch.nn.Sigmoid()
    assert step(x).tolist() == step(x).tolist() == [[0.25, 1]]
    prune.l1_unstructured(model[0], "weight", 1)
    assert step(x).tolist() == [[0, 1]]


@pytest.mark.parametrize("own_mode", [True, False])
def test_a_torch_step_that_meets_autocast_keeps_its_mode_and_its_promises(own_mode):
    import torch

    model, x = torch.nn.BatchNorm1d(1).train(own_mode), torch.tensor(X)
    step = ug.prepare(ug.param_grad, model, training=True, loss=torch.square)
    step(x), step(x)
    with torch.autocast("cpu"):
        assert step(x)["weight"].item() == pytest.approx(4, rel=1e-3)  # The outputs are -1 and 1.
    assert (model.running_mean.item(), model.training) == (0, own_mode)


def test_a_compiler_that_traces_again_in_a_later_call_finds_the_model_guarded(monkeypatch):
    import torch

    monkeypatch.setattr(type(registry.get("torch")), "compile", staticmethod(lambda fn, arrays, variables: fn))
    model = torch.nn.BatchNorm1d(1).eval()
    step = ug.prepare(ug.param_grad, model, training=True, loss=torch.square)
    for _ in range(3):
        assert step(torch.tensor(X))["weight"].item() == pytest.approx(4, rel=1e-3)
        assert (model.running_mean.item(), model.training) == (0, False)
