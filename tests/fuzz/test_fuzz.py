"""The first seeds of each backend, and thousands more among the slow tests."""

from collections import Counter

import pytest

from tests.fuzz.framework import load
from tests.fuzz.runner import Run

# The seeds of the quick tests and of all tests. A cheaper backend gets more.
SEEDS = {"torch": (12, 2000)}
SEEDS_PER_TEST = 20


def ranges():
    for backend, (quick, total) in SEEDS.items():
        yield pytest.param(backend, range(quick), id=f"{backend}-0")
        for start in range(quick, total, SEEDS_PER_TEST):
            seeds = range(start, min(start + SEEDS_PER_TEST, total))
            yield pytest.param(backend, seeds, id=f"{backend}-{start}", marks=pytest.mark.slow)


@pytest.mark.parametrize(("name", "seeds"), list(ranges()))
def test_calls_agree_with_the_native_loop(name, seeds):
    framework = load(name)
    runs = [Run(framework, seed).run() for seed in seeds]
    failures = [str(failure) for run in runs for failure in run.failures]
    assert not failures, "\n".join(failures)
    counts = sum((run.counts for run in runs), Counter())
    assert counts["comparisons"] - counts["vague comparisons"] >= len(seeds), counts
