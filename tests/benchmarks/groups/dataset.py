"""`map_dataset` on the local engine, into a new folder, against a loop that keeps the prepared call's results in
memory. Both take the same NumPy batches of 128 for the large MLP, and neither pays for tracing. Small is 5,000
samples and large is 50,000."""

import tempfile
from unittest import mock

import numpy as np

import unigrad as ug

from ..cell import Way
from ..targets import Target, speedup
from ..workload import LOSS, load
from . import grid

TITLE = "Whole data sets"
ORDER = 34
SAMPLES = {"tiny": 7, "small": 5_000, "large": 50_000}
CALLS = {"per_sample_norm": {}, "projected_grad": {"dim": 512}}
TARGETS = [Target("Throughput of `map_dataset` over the bare prepared call", speedup("prepared", "compiled"), 0.9)]


def cells(backend):
    yield from grid(backend, ways, ["per_sample_norm"], ["mlp"])
    yield from grid(backend, ways, ["projected_grad"], ["mlp"], ["tiny", "small"])


def ways(backend, call, model, size):
    work, op, options = load(backend, model, "tiny" if size == "tiny" else "large"), getattr(ug, call), CALLS[call]
    batch, count, rng = work.x.shape[0], SAMPLES[size], np.random.default_rng(0)
    x, y = rng.standard_normal((count, work.x.shape[1]), np.float32), rng.integers(10, size=count, dtype=np.int32)
    batches = [(x[i : i + batch], y[i : i + batch]) for i in range(0, count, batch)]
    step = ug.prepare(op, work.model, loss=LOSS, **options)  # Both ways share it, and so its traces.
    for _ in range(3):  # TensorFlow tries XLA on a shape's third call, and the last batch has a shape of its own.
        step(*batches[-1])

    def bare():
        return np.concatenate([step(*pair) for pair in batches])

    def stored():
        with tempfile.TemporaryDirectory() as folder, mock.patch("unigrad.datasets.job.prepare", lambda *_, **__: step):
            return ug.map_dataset(op, work.model, batches, out=folder, loss=LOSS, **options)[:]

    return [Way("bare prepared call", "compiled", bare), Way("map_dataset", "prepared", stored)]
