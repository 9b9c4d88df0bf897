"""The kinds of model that the other tests do not build."""

import os
import subprocess
import sys

import numpy as np
import pytest

import unigrad as ug
from tests.diagnosis.networks import batch, network

X, Y = batch()


def norms(report):
    return {row["layer"]: row["gradient_norm"] for row in report.rows}


def test_linen_layers_in_the_model_and_in_the_loss():
    import jax
    from flax import linen

    net = linen.Sequential([linen.Dense(4), linen.Dense(4)])
    layer = {"kernel": jax.numpy.eye(4), "bias": jax.numpy.zeros(4)}
    variables = {"params": {"layers_0": layer, "layers_1": jax.tree.map(jax.numpy.copy, layer)}}
    frozen = jax.tree.map(jax.numpy.copy, variables)
    report = ug.explain(ug.Functional(net.apply, variables), X, loss=lambda y: net.apply(frozen, y))
    assert report.ok, str(report)
    assert list(norms(report)) == ["loss.layers_1", "loss.layers_0", "layers_1", "layers_0", "input"]
    assert report.rows[2]["parameter_gradient_norm"] > 0


def test_equinox_models_of_one_sample():
    import equinox as eqx
    import jax

    model, critic = (eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(seed)) for seed in range(2))
    batched = ug.Functional(lambda net, x: jax.vmap(net)(x), model)
    report = ug.explain(batched, X, loss=lambda y: jax.vmap(critic)(y))
    assert report.ok, str(report)
    assert norms(report)["critic"] == pytest.approx(np.sqrt(X.size))
    assert norms(report)["layers.0"] > 0


def test_a_layer_inside_a_jax_checkpoint_is_out_of_sight():
    import jax

    model = ug.Functional(lambda net, x: jax.checkpoint(lambda x: net(x))(x), network("jax", (4, 4)))
    report = ug.explain(model, X)
    assert report.ok, str(report)
    assert report.rows[0]["parameter_gradient_norm"] > 0
    assert ug.compare(model, network("jax", (4, 4)), X).ok


def test_torch_checkpoints_and_scripts():
    import torch
    from torch.utils.checkpoint import checkpoint

    net = network("torch", (4, 4, 4))
    report = ug.explain(ug.Functional(lambda net, x: checkpoint(net, x, use_reentrant=False), net), X)
    assert norms(report) == pytest.approx(norms(ug.explain(net, X)))
    scripted = torch.jit.script(net)
    assert ug.explain(scripted, X).ok
    assert ug.compare(net, scripted, X).ok
    convolutional = torch.nn.Sequential(torch.nn.Conv1d(3, 2, 2), torch.nn.LayerNorm(3))
    assert ug.compare(convolutional, torch.jit.script(convolutional), X).ok
    traced = torch.jit.trace(convolutional, torch.from_numpy(X))
    assert ug.compare(traced, traced, X).ok


def test_a_tf_module_under_tf_function():
    import tensorflow as tf

    class Scale(tf.Module):
        def __init__(self, value):
            self.w = tf.Variable(np.full((4, 3), value, np.float32))

        @tf.function
        def __call__(self, x):
            return tf.tanh(x @ self.w) + tf.stop_gradient(x @ self.w)

    report = ug.explain(Scale(0.5), X)
    assert [cut["by"] for cut in report.cuts] == ["stop_gradient"]
    assert not tf.config.functions_run_eagerly()
    assert ug.compare(Scale(0.5), ug.copy_weights(Scale(0.5), Scale(0)), X).ok


KERAS_ELSEWHERE = """
import sys, keras, numpy as np, torch, unigrad as ug
source = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(12, 2))
layers = [keras.layers.Conv1D(3, 2, activation="tanh"), keras.layers.Flatten(), keras.layers.Dense(2)]
port = ug.copy_weights(source, keras.Sequential([keras.Input((5, 2)), *layers]))
x = np.random.default_rng(0).standard_normal((2, 5, 2))
for report in (ug.compare(port, source, x), ug.explain(port, x), ug.check_grad(port, x)):
    assert report.ok, report
assert "unigrad_tensorflow.backend" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["torch", "jax"])
def test_keras_on_another_backend(engine):
    environment = os.environ | {"KERAS_BACKEND": engine}
    result = subprocess.run([sys.executable, "-c", KERAS_ELSEWHERE], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]


@pytest.mark.parametrize("number", [int, float])
def test_a_python_number_is_named_as_a_cut_on_torch(number):
    report = ug.explain(lambda x: x * number(x.sum()), X, backend="torch")
    assert f"{number.__name__}()" in str(report)
