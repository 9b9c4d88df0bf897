"""The projection of one parameter: one linear map whatever form the gradient has, with a Gaussian's variance."""

import math

import numpy as np
import pytest

from unigrad import registry
from unigrad.samples.factors import Dense, Factored, Layout, Outer
from unigrad.samples.sketch import Sketch

from .models import assert_close, host, native

SAMPLES = 3


def sketch(backend, shape, dim, seed=0, name="w"):
    def place(table):
        return native(backend, table, "float32" if table.dtype.kind == "f" else "int32")

    return Sketch(seed, dim, name, shape, place)


def factored(backend, layout, plain, looked_up):
    """Random factors with so many plain and one-hot rows."""
    rng, count, terms = np.random.default_rng(0), SAMPLES * layout.groups, []
    for length, one_hot in ((plain, False), (looked_up, True)):
        rows = rng.standard_normal((count, length, layout.height), np.float32)
        rows = rng.integers(layout.height, size=(count, length), dtype=np.int32) if one_hot else rows
        columns = rng.standard_normal((count, length, layout.width), np.float32)
        terms += [Outer(native(backend, rows), native(backend, columns), one_hot)] if length else []
    return Factored(tuple(terms), layout, SAMPLES)


FORMS = {
    "rank one": ((21, 13), Layout(1, 21, 13), 1, 0),
    "sequence": ((16, 32), Layout(1, 16, 32), 5, 0),
    "lookup": ((21, 13), Layout(1, 21, 13), 0, 30),
    "tied": ((21, 13), Layout(1, 21, 13), 2, 3),
    "convolution": ((3, 3, 2, 12), Layout(1, 18, 12), 2, 0),
    "another cut": ((3, 3, 2, 12), Layout(1, 3, 72), 2, 0),
    "groups": ((16, 18), Layout(2, 8, 18), 2, 0),
    "permuted": ((4, 14, 5), Layout(1, 20, 14, (4, 5, 14), (0, 2, 1)), 2, 0),
    "narrow": ((40, 1), Layout(1, 40, 1), 1, 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_factors_and_whole_gradients_meet_the_same_matrix(backend, form):
    shape, *description = FORMS[form]
    size, engine, reference = math.prod(shape), registry.get(backend), registry.get("torch")
    matrix = sketch("torch", shape, 5)(reference, Dense(reference.xp.eye(size)), size).numpy()
    own, factors = sketch(backend, shape, 5), factored(backend, *description)

    def both_ways():
        whole = factors.full(engine)
        return whole, own(engine, factors, SAMPLES), own(engine, Dense(whole), SAMPLES)

    # One compilation on JAX, in place of one for each operation.
    whole, *projections = (engine.framework.jit(both_ways) if backend == "jax" else both_ways)()
    for projection in projections:
        assert_close(host(backend, projection), host(backend, whole) @ matrix)


def test_every_entry_counts_once_on_average():
    backend, size = registry.get("torch"), 21 * 13
    identity = Dense(backend.xp.eye(size))
    matrices = [sketch("torch", (21, 13), 8, seed)(backend, identity, size).numpy() for seed in range(300)]
    mean = np.mean([matrix @ matrix.T for matrix in matrices], axis=0)
    assert np.abs(mean - np.eye(size)).max() < 0.15  # The standard error is 0.02, and there are 37,000 entries.


def test_the_variance_is_that_of_a_gaussian_projection():
    backend, dim, (height, width) = registry.get("torch"), 32, (96, 100)
    rng = np.random.default_rng(0)
    rows = {
        "spread": rng.standard_normal(height),
        "other": rng.standard_normal(height),
        "constant": np.ones(height),
        "a run": np.arange(height) < 16,
        "one-hot": np.arange(height) == 5,
    }
    columns = [rng.standard_normal(width), np.ones(width), np.arange(width) < 16, np.arange(width) == 7]
    a, b = (np.array(side, np.float32) for side in zip(*[(r, c) for r in rows.values() for c in columns], strict=True))
    factors = Factored((Outer(native("torch", a[:, None]), native("torch", b[:, None])),), Layout(1, height, width), 20)
    exact = (a @ a.T) * (b @ b.T)
    projected = np.array([sketch("torch", (height, width), dim, s)(backend, factors, 20).numpy() for s in range(3000)])
    errors = projected @ projected.swapaxes(1, 2) - exact
    gaussian = (np.outer(exact.diagonal(), exact.diagonal()) + exact**2) / dim
    assert np.abs(errors.mean(0) / np.sqrt(gaussian / len(errors))).max() < 4.5  # Unbiased.
    ratios = (errors**2).mean(0) / gaussian
    assert ratios.max() < 1.25 * 1.15  # The bound, and the error of the largest of 210 estimates.
    assert np.median(ratios) > 0.8


def test_tables_are_far_smaller_than_the_parameter():
    sizes = []
    Sketch(0, 1024, "w", (50257, 768), lambda table: sizes.append(table.size) or table)
    assert sum(sizes) < 50257 * 768 / 40
