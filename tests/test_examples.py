"""Run docs/examples. Each example asserts its own result."""

import functools
import importlib
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "docs" / "examples"
EXAMPLES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem not in ("common", "frameworks"))
RECIPES = [name for name in EXAMPLES if name not in ("demo", "private_training")]


@pytest.fixture(autouse=True)
def _as_a_script_in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe(name, backend):
    importlib.import_module(name).main(backend)


def test_demo_agrees_on_the_fast_paths_and_saves_its_picture(tmp_path):
    results = importlib.import_module("demo").main()
    methods = {backend: result.method for (backend, call), result in results.items() if call == "per_sample_grad"}
    assert len(methods) == 4 and set(methods.values()) <= {"factored", "vmap"}, methods
    assert (tmp_path / "build" / "demo.png").read_bytes().startswith(b"\x89PNG")


@functools.cache
def accuracy_with_opacus():
    import torch
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    example = importlib.import_module("private_training")
    model, data, test = example.problem("torch")
    private = GradSampleModule(model)
    optimiser = DPOptimizer(
        torch.optim.SGD(model.parameters(), example.RATE),
        noise_multiplier=example.NOISE,
        max_grad_norm=example.MAX_NORM,
        expected_batch_size=example.BATCH,
        generator=torch.Generator().manual_seed(0),
    )
    for x, y in data:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(private(torch.tensor(x)), torch.tensor(y).long()).backward()
        optimiser.step()
    return example.accuracy("torch", model, *test)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_private_training_reaches_the_accuracy_of_opacus(backend):
    # The weights and batches are the same and the noise is not, which moves a few of the 360 test digits.
    accuracy = importlib.import_module("private_training").main(backend)
    assert accuracy == pytest.approx(accuracy_with_opacus(), abs=0.02)


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_is_listed_and_names_no_framework(name):
    assert f"]({name}.py)" in (FOLDER / "README.md").read_text()
    source = (FOLDER / f"{name}.py").read_text()
    assert [word for word in ("torch", "tensorflow", "keras", "mxnet", "jax", "flax") if word in source] == []
