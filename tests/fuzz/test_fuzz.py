"""A few cheap seeds of each backend, and thousands among the slow tests."""

from collections import Counter

import pytest

from tests.fuzz.framework import load
from tests.fuzz.runner import Run

QUICK = {"torch": range(4, 14), "tensorflow": (164, 176, 182, 184), "mxnet": range(4), "jax": (160,)}
SLOW = {"torch": 2000, "tensorflow": 400, "mxnet": 2000, "jax": 200}  # A cheaper backend gets more.
SEEDS_PER_TEST = 20


def ranges():
    for backend, total in SLOW.items():
        yield pytest.param(backend, QUICK[backend], id=f"{backend}-quick")
        for start in range(0, total, SEEDS_PER_TEST):
            seeds = range(start, start + SEEDS_PER_TEST)
            yield pytest.param(backend, seeds, id=f"{backend}-{start}", marks=pytest.mark.slow)


@pytest.mark.filterwarnings("ignore::UserWarning")  # The frameworks' advice on odd models.
@pytest.mark.parametrize(("name", "seeds"), list(ranges()))
def test_calls_agree_with_the_native_loop(name, seeds):
    framework = load(name)
    runs = [Run(framework, seed).run() for seed in seeds]
    failures = [str(failure) for run in runs for failure in run.failures]
    assert not failures, "\n".join(failures)
    counts = sum((run.counts for run in runs), Counter())
    assert counts["comparisons"] - counts["vague comparisons"] >= len(seeds), counts
