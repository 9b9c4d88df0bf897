"""Huge results reuse freed memory, and only that."""

import numpy as np

import unigrad as ug
from tests.benchmarks.workload import native
from unigrad import host


def test_a_view_keeps_a_buffer_from_being_reused():
    host.spare.clear()
    view = host.buffer((3, 1000), "float32")[1:]
    address = view.ctypes.data
    assert not np.shares_memory(host.buffer((3, 1000), "float32"), view)
    host.spare.clear()
    del view
    assert host.buffer((3, 1000), "float32")[1:].ctypes.data == address


def test_spare_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(host, "host_capacity", lambda: 16 * 10_000)
    for size in range(1000, 1100):
        host.buffer((size,), "uint8")
    assert 0 < sum(raw.size for raw in host.spare) <= 10_000


def test_a_huge_result_outlives_later_calls(backend):
    array = native(backend).array
    model = ug.Functional(lambda w, x: ug.namespace(x).matmul(x, w), array(np.ones((1024, 512), np.float32)))
    step = ug.prepare(ug.per_sample_grad, model)
    batches = np.random.default_rng(0).normal(size=(4, 5, 1024)).astype(np.float32)
    step(array(batches[0]))
    results = [step(array(x)) for x in batches]
    for x, rows in zip(batches, results, strict=True):
        np.testing.assert_array_equal(rows.numpy()["params"], np.broadcast_to(x[:, :, None], (5, 1024, 512)))
