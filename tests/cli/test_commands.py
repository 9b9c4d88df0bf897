"""`unigrad compare` and `unigrad explain`, on files as people save them."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from unigrad.cli import app

MODELS = """
import sys
import torch
from torch import nn

def build():
    print("building")
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))

def other():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2))

class Two(nn.Bilinear):
    def __init__(self):
        super().__init__(3, 2, 1)

def broken():
    raise RuntimeError("two\\nlines")

def quits():
    sys.exit(0)

def nothing():
    pass

def cut(output):
    return output.detach()
"""
X = np.arange(6).reshape(2, 3) / 6


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("models.py").write_text(MODELS)
    np.save("x.npy", X)
    np.save("y.npy", [0, 1])


def run(line):
    return CliRunner().invoke(app, line.split())


def test_the_exit_code_tells_a_match_from_a_difference():
    options = "--input x.npy --targets y.npy --loss cross_entropy"
    match = run(f"compare models.py:build models.py:build {options} --copy-weights --report out.html")
    assert (match.exit_code, match.stdout.splitlines()[0]) == (0, "The port (torch) matches the original (torch)")
    assert "<svg" in Path("out.html").read_text()
    assert run(f"compare models.py:build models.py:build {options}").exit_code == 1
    assert run(f"compare models.py:build models.py:other {options} --copy-weights --report out.json").exit_code == 1
    assert json.loads(Path("out.json").read_text())["first_forward"] == "1"


def test_explain():
    assert run("explain models.py:build --input x.npy").exit_code == 0
    result = run("explain models.py:build --input x.npy --loss models.py:cut")
    assert result.exit_code == 1
    assert "return output.detach()" in result.stdout


@pytest.mark.parametrize("helper", ["blocks.py", "blocks/__init__.py", "blocks/activations.py"])
def test_each_file_imports_the_modules_beside_it(helper):
    module = helper.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    for folder, activation in (("original", "Tanh"), ("port", "ReLU")):
        Path(folder, helper).parent.mkdir(parents=True)
        Path(folder, helper).write_text(f"from torch.nn import {activation} as Activation")
        layers = "nn.Sequential(nn.Linear(3, 4), Activation())"
        Path(folder, "model.py").write_text(f"from torch import nn\nfrom {module} import Activation\nnet = {layers}")
    try:
        result = run("compare original/model.py:net port/model.py:net --input x.npy --copy-weights")
    finally:
        for name in ("blocks", module):
            sys.modules.pop(name, None)
    assert result.exit_code == 1
    assert "Going forward, the first difference is at '1'" in result.stdout


def test_a_loss_sees_the_model_that_is_defined_beside_it():
    loss = "def loss(output):\n    return 0 * output.sum() + net.weight.sum()"
    Path("decay.py").write_text(f"import torch\nnet = torch.nn.Linear(3, 3)\n{loss}")
    run("explain decay.py:net --input x.npy --loss decay.py:loss --report out.json")
    assert json.loads(Path("out.json").read_text())["gradient_norm"] == pytest.approx(3)  # Nine ones.


@pytest.mark.parametrize(
    ("name", "encoding", "newline"),
    [("bom.py", "utf-8-sig", "\n"), ("WINDOWS.PY", "utf-8", "\r\n"), ("my model.v2 (1).py", "utf-8", "\n")],
)
def test_a_script_as_an_editor_saves_it(name, encoding, newline):
    Path(name).write_text(MODELS, encoding=encoding, newline=newline)
    result = CliRunner().invoke(app, ["explain", f"{name}:build", "--input", "x.npy", "--loss", f"{name}:cut"])
    assert result.exit_code == 1
    assert f"{name}:27: return output.detach()" in result.stdout


def test_a_mapping_file():
    Path("map.json").write_text('{"2": null, "": ["2"]}', encoding="utf-8-sig")
    result = run(
        "compare models.py:build models.py:build --input x.npy --copy-weights --mapping map.json --report r.json"
    )
    assert (result.exit_code, json.loads(Path("r.json").read_text())["first_forward"]) == (1, "output")


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.save(file, X.astype(">f8")),
        lambda file: np.save(file, np.asfortranarray(X, np.float32)),
        lambda file: np.savez(file, X),
        lambda file: np.savez_compressed(file, images=X),
    ],
)
def test_forms_of_one_array_give_one_result(save):
    with open("data", "wb") as file:
        save(file)
    results = []
    for name in ("x.npy", "data"):
        torch.manual_seed(0)
        results.append(run(f"explain models.py:build --input {name}"))
    assert results[1].exit_code == 0
    assert results[0].stdout == results[1].stdout


def test_several_arrays_are_positional_or_keyword_arguments():
    np.savez("by_place.npz", X, X[:, :2])
    np.savez("by_name.npz", input2=X[:, :2], input1=X)
    for name in ("by_place", "by_name"):
        assert run(f"compare models.py:Two models.py:Two --input {name}.npz --copy-weights").exit_code == 0


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


BAD_FILES = {
    "never unpickled": [
        lambda file: np.save(file, np.array([Trap()])),
        lambda file: np.savez(file, x=np.array([Trap()])),
        lambda file: pickle.dump(Trap(), file),
        lambda file: np.savetxt(file, X),
    ],
    "torch.save": [lambda file: torch.save(Trap(), file)],
    "damaged": [lambda file: None, lambda file: file.write(Path("x.npy").read_bytes()[:-5])],
    "values of type": [lambda file: np.save(file, ["a"]), lambda file: np.save(file, np.zeros(2, "f4,i4"))],
    "no array": [np.savez],
    "all by position or all by name": [lambda file: np.savez(file, X, mask=X)],
}


def assert_bad_use(result, cause):
    assert result.exit_code == 2
    assert not result.stdout
    (line,) = [line for line in result.stderr.splitlines() if line != "building"]
    assert cause in line


@pytest.mark.parametrize(("cause", "save"), [(cause, save) for cause, saves in BAD_FILES.items() for save in saves])
def test_other_files_are_refused_and_never_unpickled(cause, save):
    with open("bad.npy", "wb") as file:
        save(file)
    assert_bad_use(run("explain models.py:build --input bad.npy"), cause)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("models.py:build --input missing.npy", "No such file"),
        ("models.py --input x.npy", "FILE.py:NAME"),
        ("missing.py:build --input x.npy", "There is no file"),
        ("models.py:bild --input x.npy", "must define 'bild'"),
        ("models.py:broken --input x.npy", "models.py:18: two lines"),
        ("models.py:quits --input x.npy", "SystemExit"),
        ("models.py:nothing --input x.npy", "must give a model"),
        ("models.py:Two --input x.npy --copy-weights", "TypeError"),
        ("models.py:build --input y.npy", "RuntimeError"),
        ("models.py:build --input x.npy --targets y.npy --loss hinge", "loss must be"),
        ("models.py:build --input x.npy --targets y.npy", "targets need a loss"),
        ("models.py:build --input x.npy --report out.pdf", ".html or .json"),
        ("models.py:build --input x.npy --mapping x.npy", "as JSON"),
    ],
)
def test_bad_use_exits_2_with_one_line(arguments, cause):
    assert_bad_use(run(f"compare models.py:build {arguments}"), cause)


def test_a_script_in_utf_16_is_refused_by_name():
    Path("wide.py").write_text(MODELS, encoding="utf-16")
    assert_bad_use(run("explain wide.py:build --input x.npy"), "'wide.py' must be valid Python in UTF-8")


def test_a_file_that_imports_mxnet_plainly():
    build = "def build():\n    net = mx.gluon.nn.Dense(2)\n    net.initialize()\n    return net\n"
    Path("gluon.py").write_text(f"import mxnet as mx\n{build}")
    command = [sys.executable, "-c", "from unigrad.cli import main; main()"]
    result = subprocess.run([*command, "explain", "gluon.py:build", "--input", "x.npy"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
