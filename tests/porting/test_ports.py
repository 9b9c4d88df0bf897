"""Right ports pass, in every direction."""

import itertools

import numpy as np
import pytest

import unigrad as ug
from tests.conftest import BACKENDS
from tests.porting.support import ARCHITECTURES, build, data, original, output

DIRECTIONS = list(itertools.permutations(BACKENDS, 2))
# In the quick run each direction comes once, and each architecture leaves and enters each framework.
QUICK = [
    (BACKENDS[i], BACKENDS[(i + step) % 4], architecture)
    for step, architecture in enumerate(ARCHITECTURES, 1)
    for i in range(4)
]


def check_port(source, target, architecture, seed):
    a = original(source, architecture, seed)
    b = ug.copy_weights(a, build(target, architecture))
    x, y = data(architecture, seed, source)
    expected = output(a, x)
    np.testing.assert_allclose(output(b, data(architecture, seed, target)[0]), expected, rtol=1e-4, atol=1e-4)
    report = ug.compare(a, b, x, y, loss="cross_entropy") if seed % 2 == 0 else ug.compare(a, b, x)
    assert report.ok, report
    paired = [row for row in report.rows if row["parameter_gradient"] is not None]
    assert len(paired) >= {"cnn": 7, "transformer": 10, "lstm": 3}[architecture], report
    assert all(row["forward"] is not None and row["gradient"] is not None for row in paired[-1:]), report


@pytest.mark.parametrize(("source", "target", "architecture"), QUICK)
def test_a_right_port_passes(source, target, architecture):
    check_port(source, target, architecture, 0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_a_right_port_passes_over_many_seeds(source, target, architecture):
    for seed in range(1, 11):
        check_port(source, target, architecture, seed)
