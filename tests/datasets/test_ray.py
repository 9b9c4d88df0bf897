"""The Ray engine, on a real Ray that listens on loopback."""

import ipaddress
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import unigrad as ug
from tests.benchmarks import workload
from unigrad import cleanup, registry
from unigrad.datasets.cluster import start_private_cluster
from unigrad.datasets.workers import _pickled

from .models import LOSS, NORMS, X, Y, assert_close, batches, classifier, host, native


@pytest.fixture(scope="module", autouse=True)
def _workers_find_the_tests_and_no_other_cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


def run(out, model, data=None, **options):
    options = {"loss": LOSS, "workers": 1} | options
    return ug.map_dataset(ug.per_sample_norm, model, data or batches(), out=out, engine="ray", **options)


def assert_private(processes):
    for process in processes:
        assert not any(part.endswith("dashboard.py") for part in process.cmdline())
        for connection in process.net_connections():
            for end in filter(None, (connection.laddr, connection.raddr)):
                address = ipaddress.ip_address(end.ip)
                assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, (process, connection)


def test_a_private_ray_gives_the_local_result_though_a_worker_is_killed(tmp_path):
    import torch

    log = tmp_path / "loads"
    log.touch()

    class Logged(torch.nn.Sequential):
        def __setstate__(self, state):
            super().__setstate__(state)
            with log.open("a") as file:
                print(os.getpid(), file=file)

    model = Logged(torch.nn.Linear(12, 10), torch.nn.Tanh(), torch.nn.Linear(10, 3))
    earlier, started = psutil.Process().children(recursive=True), []
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)

    def data():
        for count, batch in enumerate(batches(1) * 2):
            if count == 10:
                started.extend(p for p in psutil.Process().children(recursive=True) if p not in earlier)
                assert_private(started)
                (victim,) = (process for process in started if process.pid == int(log.read_text().split()[0]))
                victim.kill()
            yield batch

    options = {"loss": LOSS, "dim": 5, "params": model[0]}
    rows = ug.map_dataset(ug.projected_grad, model, data(), out=tmp_path / "ray", engine="ray", workers=2, **options)
    assert_close(rows, ug.map_dataset(ug.projected_grad, model, batches(1) * 2, out=tmp_path / "local", **options)[:])
    loads = log.read_text().split()
    assert len(loads) == len(set(loads)) == 3  # Two workers and one restart, each loading once.
    assert not ray.is_initialized() and not psutil.wait_procs(started, timeout=60)[1]
    assert {key: os.environ.get(key) for key in before[0]} == before[0]
    assert signal.getsignal(signal.SIGTERM) == before[1]


def hybridized_block():
    gluon = ug.load("mxnet").gluon
    block = gluon.nn.Dense(3)
    block.initialize()
    block.hybridize(static_alloc=True)
    return block


def keras_subclass():
    import keras

    class Net(keras.Model):
        def __init__(self, width):
            super().__init__()
            self.stack = [keras.layers.Dense(width, "tanh", name="dense"), keras.layers.BatchNormalization()]
            self.heads = {"out": keras.layers.Dense(3)}

        def call(self, x):
            return self.heads["out"](self.stack[1](self.stack[0](x)))

    model = Net(5)
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, X[:, :3], verbose=0)
    return model


@pytest.mark.parametrize(("backend", "make"), [("mxnet", hybridized_block), ("tensorflow", keras_subclass)])
def test_models_that_defeat_plain_pickling_are_packed(backend, make):
    model = make()
    model(native(backend, X))
    copy = pickle.loads(_pickled(registry.get(backend), model))
    assert list(ug.parameters(copy)) == list(ug.parameters(model))
    assert_close(*(ug.per_sample_norm(own, X[:2], Y[:2], loss=LOSS) for own in (copy, model)))


class TestOnTheUsersCluster:
    @pytest.fixture(scope="class", autouse=True)
    def _cluster(self):
        with cleanup.Block():
            start_private_cluster(num_cpus=2, num_gpus=1)  # Ray only counts GPUs, so none need exist.
            yield
            assert ray.is_initialized()

    @pytest.mark.parametrize(
        "backend", ["mxnet", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "tensorflow", "jax"))]
    )
    def test_a_model_that_has_run_travels(self, backend, tmp_path):
        work = workload.load(backend, "cnn", "tiny")
        x, y = host(backend, work.x), host(backend, work.y)
        expected = ug.per_sample_norm(work.model, x, y, loss=LOSS)
        assert_close(run(tmp_path, work.model, [(work.x, work.y)] * 2), np.tile(expected, 2))

    def test_a_worker_claims_a_gpu_and_builds_its_own_model(self, tmp_path):
        def build():
            (tmp_path / "devices").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
            return ug.assign(classifier("mxnet"), np.zeros(150, np.float32))

        options = {"workers": 2, "ray_options": {"num_gpus": 1}, "worker_model": build}  # Only one fits.
        assert_close(run(tmp_path / "out", classifier("mxnet"), **options), NORMS)
        assert (tmp_path / "devices").read_text() == "0"

    def test_a_failing_batch_keeps_its_error_and_either_engine_resumes(self, tmp_path):
        model = classifier("mxnet")
        with pytest.raises(ug.UnigradError, match=r"(?s)^Labels must be.*stopped at batch 1 .* keeps 4 finished"):
            run(tmp_path, model, [batches()[0], (X[4:8], Y[4:8] + 7), batches()[2]])
        assert_close(ug.map_dataset(ug.per_sample_norm, model, batches(), out=tmp_path, loss=LOSS), NORMS)

    @pytest.mark.slow
    def test_a_failing_loader_keeps_the_batches_in_flight(self, tmp_path):
        def data():
            yield from batches()[:2]
            raise RuntimeError("the loader broke")

        with pytest.raises(RuntimeError, match="keeps 8 finished"):
            run(tmp_path, classifier("mxnet"), data(), workers=2)
        assert_close(run(tmp_path, classifier("mxnet")), NORMS)

    @pytest.mark.slow
    def test_another_model_on_the_worker_is_refused(self, tmp_path):
        def doubled():
            model = classifier("mxnet")
            return ug.Functional(lambda weights, x: 2 * model.fn(weights, x), model.params)

        with pytest.raises(ValueError, match="the first batch comes out differently"):
            run(tmp_path, classifier("mxnet"), worker_model=doubled)
        with pytest.raises(ValueError, match="only one of them has"):
            run(tmp_path, classifier("mxnet"), worker_model=lambda: classifier("mxnet", {"hidden": X}))

    def test_a_worker_that_keeps_dying_ends_the_run(self, tmp_path):
        with pytest.raises(ug.UnigradError, match="Ray gave up on a worker"):
            run(tmp_path, classifier("mxnet"), worker_model=lambda: os._exit(1), ray_options={"max_task_retries": 0})

    def test_what_can_never_run_is_refused(self, tmp_path):
        with pytest.raises(ValueError, match="asks for 2 GPU, but the Ray cluster has 1"):
            run(tmp_path, classifier(), ray_options={"num_gpus": 2})
        unpicklable = (item for item in ())
        with pytest.raises(TypeError, match="pickled, but that fails"):
            run(tmp_path, classifier(), loss=lambda output, y: unpicklable and output)
