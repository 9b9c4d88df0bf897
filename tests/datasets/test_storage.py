"""No row is lost in silence, and the folders of earlier releases stay usable."""

import functools
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import unigrad as ug
from tests.interrupts import interrupted

from .models import NORMS, X, assert_close, batches, with_dropout
from .test_identity import cross_entropy
from .test_resume import HERE, contents, finished, run

WITH_NAN = batches(x=np.where((np.arange(11) // 3 == 1)[:, None], np.nan, X))
NAN_NORMS = np.where(np.arange(11) // 3 == 1, np.nan, NORMS)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("unigrad.datasets.store._CHUNK_ROWS", 3)


DAMAGE = {
    "missing": Path.unlink,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "from an earlier save": lambda path: path.write_bytes(path.read_bytes()[:8] + np.float32("nan").tobytes()),
}


@pytest.mark.parametrize("random", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_raises(damage, random, tmp_path):
    job = {"data": batches(2), "model": with_dropout() if random else None}
    run(tmp_path, **job)
    DAMAGE[damage](tmp_path / "c" / "1")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="c/1 is missing or incomplete") as caught:
        run(tmp_path, **job)
    assert isinstance(caught.value, ug.UnigradError) and contents(tmp_path) == before


def test_a_chunk_that_is_lost_after_the_run_raises(tmp_path):
    rows = run(tmp_path)
    (tmp_path / "c" / "1").unlink()
    assert_close(rows[6:], NORMS[6:])
    with pytest.raises(OSError, match="c/1 is missing"):
        np.asarray(rows)


def test_true_nans_are_no_damage(tmp_path):
    for _ in range(2):
        assert_close(run(tmp_path, WITH_NAN), NAN_NORMS)


def test_rows_reach_the_disk_before_their_record(tmp_path, monkeypatch):
    """A disk that keeps only what was synced: a file's content, and a folder's entries."""
    monkeypatch.setattr("unigrad.datasets.store._WORK_PER_SAVE", 0)
    out, synced, entries, replace = tmp_path / "out", {}, {}, Path.replace

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            entries[status.st_ino] = {entry.name: entry.inode() for entry in os.scandir(descriptor)}
        synced[status.st_ino] = status.st_size

    def is_safe(path):
        return entries.get(path.parent.stat().st_ino, {}).get(path.name) == path.stat().st_ino

    def checked(source, target):
        assert synced.pop(source.stat().st_ino) == source.stat().st_size
        assert target.name != "zarr.json" or all(map(is_safe, [out, *out.glob("c"), *out.glob("c/**/*")]))
        return replace(source, target)

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Path, "replace", checked)
    assert run(out, op=ug.projected_grad, dim=4).shape == (11, 4)
    assert is_safe(out / "zarr.json")


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_after_an_interrupt_at_any_line_the_same_call_finishes(stride, tmp_path):
    kept = []  # As a notebook keeps the last traceback, with all that its frames hold.
    for place in range(0, 10**6, stride):
        out = tmp_path / str(place)
        error = interrupted(functools.partial(run, out), place, "unigrad.datasets")[1]
        assert_close(run(out), NORMS)
        if error is None:
            break
        kept.append(error)
    assert kept


# Each fixture is two of three batches, as unigrad 0.2.0 wrote them. None may be written again.


def old_folder(name, tmp_path):
    return shutil.copytree(HERE / f"format_1_{name}", tmp_path / "old")


def test_an_old_projection_goes_on_with_the_same_seed(tmp_path):
    out, job = old_folder("projected", tmp_path), {"op": ug.projected_grad, "dim": 4, "seed": 5}
    fresh = run(tmp_path / "new", **job)[:]
    assert_close(finished(out), fresh[:8])
    for _ in ("resumed", "complete"):
        assert_close(run(out, **job), fresh)
    (out / "c" / "1" / "0").unlink()
    with pytest.raises(OSError, match="missing"):
        run(out, **job)


def test_an_old_folder_may_lack_a_chunk_of_nan(tmp_path):
    out = old_folder("nan", tmp_path)
    assert not (out / "c" / "1").exists()
    assert_close(run(out, WITH_NAN), NAN_NORMS)


def test_an_old_random_job_resumes_if_its_rows_could_be_drawn(tmp_path):
    out = old_folder("dropout", tmp_path)
    before = finished(out)
    with pytest.raises(ValueError, match="another loss, mode or model"):
        run(out, model=with_dropout(rate=0.01), loss=cross_entropy(label_smoothing=0.9))
    with pytest.warns(UserWarning, match="0.2 or earlier"):
        np.testing.assert_array_equal(run(out, model=with_dropout(), loss=cross_entropy())[:8], before)
