import dataclasses
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import unigrad as ug
from unigrad import registry
from unigrad.cli import app
from unigrad.conformance import load_kit

ONE = ["--only", "call/mlp/input_grad@"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": "200"})


@pytest.fixture
def absent(monkeypatch):
    """The registry holds torch, and a backend whose framework is not installed."""
    torch = registry.plugins()["torch"]
    missing = dataclasses.replace(
        torch,
        name="absent",
        framework="absent_framework",
        packages=("absent_framework",),
        backend="absent_framework:Backend",
        install='pip install "unigrad[absent]"',
    )
    monkeypatch.setattr(registry, "plugins", lambda: {"torch": torch, "absent": missing})


def test_conformance_prints_a_table_and_writes_json(backend, tmp_path):
    one = ["--full", "--only", f"call/mlp/input_grad@{load_kit(backend).flavours[0]}"]
    done = invoke("conformance", "--backend", backend, "--device", "cpu", "--json", tmp_path / "out.json", *one)
    assert done.exit_code == 0, done.output
    assert all(word in done.stdout for word in ("call/mlp", backend, "1 pass"))
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["ok"] is True
    assert [(r["backend"], r["status"]) for r in document["results"]] == [(backend, "pass")]


def test_a_wrong_value_on_torch_exits_1(monkeypatch, tmp_path):
    monkeypatch.setattr(ug, "input_grad", lambda model, x, y, loss: x)
    done = invoke("conformance", "--backend", "torch", "--json", tmp_path / "out.json", *ONE)
    assert done.exit_code == 1
    assert "FAIL torch call/mlp/input_grad@eager" in done.stderr
    assert json.loads((tmp_path / "out.json").read_text())["ok"] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "absent"], 'pip install "unigrad[absent]"'),
        (["--backend", "[/bold]"], "'[/bold]'"),
        (["--backend", "torch", "--device", "gpu:99"], "no device 'gpu:99'; it has cpu:0"),
        (["--backend", "torch", "--only", "nothing"], "no check matches nothing"),
    ],
)
def test_what_was_asked_for_and_is_missing_fails(absent, arguments, message):
    done = invoke("conformance", *arguments)
    assert done.exit_code == 1
    assert message in done.stderr


def test_by_default_only_installed_backends_run(absent):
    done = invoke("conformance", *ONE)
    assert done.exit_code == 0
    assert "torch" in done.stdout and "absent" not in done.stdout


def test_a_json_path_that_cannot_be_written_is_refused_before_the_run(tmp_path):
    done = invoke("conformance", "--json", tmp_path / "no" / "out.json")
    assert done.exit_code == 2
    assert "call/mlp" not in done.stdout


def test_doctor_lists_what_is_there_and_how_to_get_the_rest(absent):
    done = invoke("doctor")
    assert done.exit_code == 0
    words = (ug.load("torch").__version__, "cpu:0", "not installed", 'pip install "unigrad[absent]"')
    assert all(word in done.stdout for word in words)


def test_doctor_reports_a_framework_that_does_not_work(absent, monkeypatch):
    monkeypatch.setattr(ug, "input_grad", lambda *args, **options: 5)
    done = invoke("doctor")
    assert done.exit_code == 1
    assert "broken" in done.stdout and "came out as 5" in done.stdout


def test_the_suite_runs_without_pytest_on_a_second_mxnet_device():
    script = "import sys; sys.modules.update(pytest=None, hypothesis=None); from unigrad.cli import main; main()"
    command = [sys.executable, "-c", script, "conformance", "--backend", "mxnet", "--device", "cpu:1", *ONE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
