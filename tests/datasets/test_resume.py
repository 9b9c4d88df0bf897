"""Interrupted runs, and the folders that a run must leave alone."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr

import unigrad as ug

from .models import LOSS, NORMS, WEIGHTS, X, Y, assert_close, batches, classifier, traced_classifier

HERE = Path(__file__).parent


def run(out, data=None, model=None, op=ug.per_sample_norm, **options):
    return ug.map_dataset(op, model or traced_classifier(), data or batches(), out=out, **({"loss": LOSS} | options))


def failing_after(count, error=RuntimeError, data=None):
    yield from (data or batches())[:count]
    raise error("the loader broke")


def interrupt(out, **options):
    """Leaves two of the three batches finished."""
    with pytest.raises(RuntimeError, match="the loader broke"):
        run(out, failing_after(2), **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def finished(folder):
    return zarr.open(folder, mode="r")[:]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failing_loader_keeps_the_finished_rows(error, tmp_path):
    with pytest.raises(error, match=r"stopped at batch 2 .* keeps 8 finished rows"):
        run(tmp_path, failing_after(2, error))
    assert_close(finished(tmp_path), NORMS[:8])
    assert_close(run(tmp_path), NORMS)


def test_a_failing_batch_can_be_mended(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)Labels must be.*stopped at batch 2"):
        run(tmp_path, [*batches()[:2], (X[8:], Y[8:] + 7)])
    assert_close(run(tmp_path, method="loop", chunk_size=2), NORMS)


def test_finished_batches_are_not_computed_again(tmp_path, monkeypatch):
    from unigrad.datasets.job import Job

    with pytest.raises(RuntimeError):
        run(tmp_path, failing_after(9, data=batches(1)))
    computed, call = [], Job.__call__
    monkeypatch.setattr(Job, "__call__", lambda job, batch: computed.append(batch.inputs[0]) or call(job, batch))
    assert_close(run(tmp_path, batches(1)), NORMS)
    assert_close(computed, X[[0, 8, 9, 10]])  # The first and the last finished one are checked.


def test_a_complete_folder_is_returned_as_it_is(backend, tmp_path):
    model, data = classifier(backend), batches(11)
    run(tmp_path, data, model)
    before = contents(tmp_path)
    assert_close(run(tmp_path, data, model), NORMS)
    assert contents(tmp_path) == before


def test_a_run_resumes_from_every_state_that_the_folder_goes_through(tmp_path, monkeypatch):
    """Files change only by renaming, so a kill leaves the folder as it is just before or after a rename."""
    monkeypatch.setattr("unigrad.datasets.store._CHUNK_ROWS", 3)
    monkeypatch.setattr("unigrad.datasets.store._WORK_PER_SAVE", 0)
    states, replace = [], Path.replace

    def recording(source, target):
        states.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(states))))
        return replace(source, target)

    with monkeypatch.context() as patch, zarr.config.set({"async.concurrency": 1}):
        patch.setattr(Path, "replace", recording)
        run(tmp_path / "out")
    assert len(states) == 11  # Six chunks, and zarr.json when empty, after each batch and when complete.
    for state in states:
        if (state / "zarr.json").exists():
            assert_close(finished(state), NORMS[: len(finished(state))])
        assert_close(run(state), NORMS)


KILLED = """
import os, signal, sys, time
import unigrad as ug
from tests.datasets.models import LOSS, batches, classifier

def data():
    yield from batches()[:2]
    if not os.fork():  # A loader's worker, which outlives the run.
        time.sleep(100)
    os.kill(os.getpid(), signal.SIGKILL)

ug.map_dataset(ug.per_sample_norm, classifier(), data(), out=sys.argv[1], loss=LOSS)
"""


def test_a_killed_run_resumes(tmp_path):
    process = subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], cwd=HERE.parents[1], start_new_session=True)
    try:
        assert process.wait(300) == -signal.SIGKILL
        assert len(finished(tmp_path)) in (4, 8)
        assert_close(run(tmp_path), NORMS)
    finally:
        os.killpg(process.pid, signal.SIGKILL)


def test_a_full_disk_keeps_the_finished_rows(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    def data():
        yield batches()[0]
        patch.setattr(Path, "replace", full)
        yield from batches()[1:]

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"(?s)No space left.*keeps 4 fin") as caught:
        run(tmp_path, data())
    assert isinstance(caught.value, ug.UnigradError) and caught.value.errno == errno.ENOSPC
    assert_close(finished(tmp_path), NORMS[:4])
    assert_close(run(tmp_path), NORMS)


def nudged():
    weights = WEIGHTS | {"out": WEIGHTS["out"].copy()}
    weights["out"][9, 2] = np.nextafter(weights["out"][9, 2], 1)
    return classifier(weights=weights)


def another_activation():
    return ug.Functional(lambda w, x: (x @ w["hidden"]).relu() @ w["out"], classifier().params)


OTHER_JOBS = {
    "weights": (lambda: {"model": nudged()}, "other weights"),
    "architecture": (lambda: {"model": another_activation()}, "another loss, mode or model"),
    "call": (lambda: {"op": ug.per_sample_grad}, "call='per_sample_norm', and this call has 'per_sample_grad'"),
    "option": (lambda: {"per_param": True}, "per_param=False, and this call has True"),
    "selection": (lambda: {"params": "out"}, r"params=\['hidden', 'out'\], and this call has \['out'\]"),
    "loss": (lambda: {"loss": lambda output, y: output}, "loss='cross_entropy', and this call has 'a function'"),
    "shuffled": (lambda: {"data": batches(4, X[::-1], Y[::-1])}, "other data.*turn off shuffling"),
    "one label": (lambda: {"data": batches(4, X, Y ^ (np.arange(11, dtype=np.int32) == 6))}, "other data"),
    "batch size": (lambda: {"data": batches(2)}, "other data"),
    "fewer": (lambda: {"data": batches()[:1]}, "2 batches, and these end after 1"),
}


@pytest.mark.parametrize("change", OTHER_JOBS)
def test_another_job_is_refused(change, tmp_path):
    interrupt(tmp_path)
    before, (arguments, message) = contents(tmp_path), OTHER_JOBS[change]
    with pytest.raises(ValueError, match=message):
        run(tmp_path, **arguments())
    assert contents(tmp_path) == before


def test_more_data_than_a_complete_folder_has_is_refused(tmp_path):
    run(tmp_path, batches()[:2])
    with pytest.raises(ValueError, match="all of 2 batches, and these are more"):
        run(tmp_path)


def test_a_loss_function_is_known_by_its_values(tmp_path):
    def scaled(factor):
        return lambda output, y: factor * output**2

    interrupt(tmp_path, loss=scaled(1))
    with pytest.raises(ValueError, match="another loss"):
        run(tmp_path, loss=scaled(1.01))
    assert run(tmp_path, loss=lambda output, y: output * output).shape == (11,)


def test_defaults_and_other_spellings_are_the_same_job(tmp_path):
    interrupt(tmp_path, op=ug.projected_grad, dim=4)
    assert run(tmp_path, op=ug.projected_grad, dim=np.int64(4), seed=0, params="*", backend="torch").shape == (11, 4)


def test_a_random_model_resumes_in_its_own_mode_and_with_its_own_loss(tmp_path):
    from torch import nn

    model = nn.Sequential(nn.Dropout(), nn.Linear(12, 3))
    options = {"model": model, "loss": lambda output, y: output}
    for mode in (False, True):
        model.train(mode)
        interrupt(tmp_path / str(mode), **options)
        model.train(not mode)
        with pytest.raises(ValueError, match="another loss, mode or model"):
            run(tmp_path / str(mode), **options)
    model.train()
    with pytest.raises(ValueError, match="another loss, mode or model"):
        run(tmp_path / "True", model=model, loss=lambda output, y: 2 * output)
    before = finished(tmp_path / "True")
    np.testing.assert_array_equal(run(tmp_path / "True", **options)[:8], before)


FOREIGN = {
    "files": lambda out: (out / "notes.txt").write_text("mine"),
    "folders": lambda out: (out / "c").mkdir(),
    "zarr": lambda out: zarr.create_array(out, data=np.arange(3.0)),
    "not json": lambda out: (out / "zarr.json").write_bytes(b"\xff\x00"),
    "json list": lambda out: (out / "zarr.json").write_text("[]"),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_folder_is_left_alone(kind, tmp_path):
    FOREIGN[kind](tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="new or empty folder"):
        run(tmp_path)
    assert contents(tmp_path) == before


def test_a_file_is_left_alone(tmp_path):
    (tmp_path / "out").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        run(tmp_path / "out")
    with pytest.raises(ug.UnigradError, match="Cannot write to"):
        run(tmp_path / "out" / "rows")
    assert (tmp_path / "out").read_text() == "mine"


def test_a_second_run_on_a_folder_in_use_is_refused(tmp_path):
    def data():
        for batch in batches():
            with pytest.raises(ValueError, match="another is writing"):
                run(tmp_path)
            yield batch

    assert_close(run(tmp_path, data()), NORMS)


def test_a_folder_in_format_1_still_resumes(tmp_path):
    """The fixture is what `interrupt` wrote in the first release. It must never be written again."""
    out = shutil.copytree(HERE / "format_1", tmp_path / "out")
    assert_close(finished(out), NORMS[:8])
    assert_close(run(out), NORMS)


def test_a_later_format_is_refused(tmp_path):
    out = shutil.copytree(HERE / "format_1", tmp_path / "out")
    metadata = json.loads((out / "zarr.json").read_text())
    metadata["attributes"]["unigrad"]["format"] = 2
    (out / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"reads format 1, but .* has format 2"):
        run(out)
