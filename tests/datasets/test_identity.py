"""A folder serves only the job that wrote it, also where its rows are random."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import unigrad as ug
from unigrad.datasets.fingerprint import fingerprint

from .models import X, Y, batches, with_dropout
from .test_resume import contents, finished, interrupt, run

SETTINGS = SimpleNamespace(temperature=1.0)


def tempered(output, labels):
    return (output / SETTINGS.temperature) ** 2


def hooked():
    model = with_dropout()
    model[1].register_forward_hook(lambda layer, args, output: 2 * output)
    return model


def cross_entropy(**options):
    from torch import nn

    return nn.CrossEntropyLoss(**options)


def weighted(*weights):
    import torch

    return cross_entropy(weight=torch.tensor(weights), reduction="sum")


OTHER_RANDOM_JOBS = {
    "setting of the loss": lambda: {"loss": cross_entropy(label_smoothing=0.05)},
    "array of the loss": lambda: {"loss": weighted(1.0, 1.0, 1.1)},
    "activation": lambda: {"model": with_dropout("Softsign")},
    "rate": lambda: {"model": with_dropout(rate=0.11)},
    "hook": lambda: {"model": hooked()},
}
LABELLED = batches(4, X, Y.astype(np.int64))


@pytest.mark.parametrize("change", OTHER_RANDOM_JOBS)
def test_another_random_job_is_refused(change, tmp_path):
    job = {"data": LABELLED, "model": with_dropout(), "loss": weighted(1.0, 1.0, 1.0)}
    run(tmp_path, **job)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="another loss, mode or model"):
        run(tmp_path, **job | OTHER_RANDOM_JOBS[change]())
    assert contents(tmp_path) == before


def test_a_random_job_is_known_by_the_globals_of_its_loss(tmp_path, monkeypatch):
    interrupt(tmp_path, model=with_dropout(), loss=tempered)
    before = finished(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="settings of the loss"):
        patch.setattr(SETTINGS, "temperature", 1.01)
        run(tmp_path, model=with_dropout(), loss=tempered)
    np.testing.assert_array_equal(run(tmp_path, model=with_dropout(), loss=tempered)[:8], before)


def test_a_loss_that_differs_only_between_the_first_and_the_last_batch_is_refused(tmp_path):
    data = batches(4, X, np.array([0, 1, 0, 1, 2, 2, 2, 2, 0, 1, 0]))
    run(tmp_path, data, loss=weighted(1.0, 1.0, 1.0))
    with pytest.raises(ValueError, match="another loss"):
        run(tmp_path, data, loss=weighted(1.0, 1.0, 2.0))


def test_objects_among_the_data_count_by_their_contents(tmp_path):
    model = ug.Functional(lambda net, x, meta: net(x) * meta.scale, with_dropout().eval())

    def data(*scales):
        return [((x, SimpleNamespace(scale=scale)), y) for scale, (x, y) in zip(scales, batches(), strict=True)]

    run(tmp_path, data(1, 1, 1), model, method="loop")
    with pytest.raises(ValueError, match="other data"):
        run(tmp_path, data(1, 2, 1), model, method="loop")
    assert run(tmp_path, data(1, 1, 1), model, method="loop").shape == (11,)


def build(backend, rate=0.5, activation="tanh", crossed=False):
    """A model with dropout, whose weights depend on nothing. `crossed` connects the same layers in another way."""
    if backend == "torch":
        model = with_dropout({"tanh": "Tanh", "relu": "ReLU"}[activation], rate)
        model[1], model[2] = (model[2], model[1]) if crossed else (model[1], model[2])
        return model
    if backend == "tensorflow":
        import keras

        x = keras.Input((12,))
        a, b = keras.layers.Dense(12, activation, kernel_initializer="ones")(x), keras.layers.Dropout(rate)(x)
        return keras.Model(x, keras.layers.Subtract()([a, keras.layers.Add()([b, a if crossed else x])]))
    if backend == "mxnet":
        mx = ug.load("mxnet")
        model, nn = mx.gluon.nn.HybridSequential(), mx.gluon.nn
        model.add(nn.Dense(3, in_units=12), *[nn.Activation(activation), nn.Dropout(rate)][:: -1 if crossed else 1])
        model.initialize(mx.init.One())
        model.hybridize()
        return model
    from flax import nnx

    rest = [getattr(nnx, activation), nnx.Dropout(rate, rngs=nnx.Rngs(0))][:: -1 if crossed else 1]
    return nnx.Sequential(nnx.Linear(12, 3, rngs=nnx.Rngs(0)), *rest)


def test_a_fingerprint_changes_with_the_layers_and_not_with_their_use(backend):
    model = build(backend)
    known = fingerprint(model)
    others = [build(backend, **change) for change in ({"rate": 0.4}, {"activation": "relu"}, {"crossed": True})]
    assert len({None, known, *map(fingerprint, others)}) == 5
    assert fingerprint(build(backend)) == known
    ug.prepare(ug.per_sample_norm, model, training=True)(X[:3])
    model(ug.registry.get(backend).from_numpy(X, "float32", None))
    assert fingerprint(model) == known


ELSEWHERE = """
import json, sys
from tests.datasets.test_identity import build, fingerprint, tempered
print(json.dumps([fingerprint(build(sys.argv[1])), fingerprint(tempered)]))
"""


@pytest.mark.slow
def test_a_fingerprint_is_the_same_in_another_process(backend):
    command, environment = [sys.executable, "-c", ELSEWHERE, backend], os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    assert json.loads(output.splitlines()[-1]) == [fingerprint(build(backend)), fingerprint(tempered)]


def test_a_job_that_cannot_be_read_runs_but_resumes_only_if_its_rows_repeat(tmp_path):
    class Secretive:
        __slots__ = ()

        def __repr__(self):
            raise NotImplementedError

    def loss(output, labels, unread=Secretive()):  # noqa: B008
        return output**2

    for training in (False, True):
        interrupt(tmp_path / str(training), model=with_dropout().train(training), loss=loss)
    assert run(tmp_path / "False", model=with_dropout().eval(), loss=loss).shape == (11,)
    with pytest.raises(ValueError, match="another loss"):
        run(tmp_path / "True", model=with_dropout(), loss=loss)
