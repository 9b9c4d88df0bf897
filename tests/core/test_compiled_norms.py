"""A mean over positions makes a cotangent a broadcast, whose products XLA on a CPU fuses wrongly at real sizes."""

import numpy as np
import pytest

import unigrad as ug
from tests.benchmarks.workload import native
from unigrad.conformance import load_kit
from unigrad.conformance.trial import Trial

COMPILERS = {"jax": lambda jax, f: jax.jit(f), "tensorflow": lambda tf, f: tf.function(f, jit_compile=True)}


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize(("length", "width"), [(32, 256), (128, 64)])  # Kept as factors, and formed.
@pytest.mark.parametrize("route", ["prepared", "inside"])
def test_norms_before_a_mean(backend, length, width, route):
    random, array = np.random.default_rng(0), native(backend).array
    x, w = (random.normal(size=shape).astype(np.float32) for shape in [(32, length, 4 * width), (4 * width, width)])

    def forward(w, x):
        xp = ug.namespace(x)
        return xp.sin(xp.mean(xp.matmul(x, w), axis=1))

    model = ug.Functional(forward, array(w))
    if route == "prepared":
        step = ug.prepare(ug.per_sample_norm, model)
    else:
        step = COMPILERS[backend](ug.load(backend), lambda x: ug.per_sample_norm(model, x))
    expected = np.linalg.norm(x.mean(1), axis=1) * np.linalg.norm(np.cos(x.mean(1) @ w), axis=1)
    for _ in range(4):  # TensorFlow takes up XLA on the third call.
        np.testing.assert_allclose(step(array(x)), expected, rtol=1e-4)


def test_a_jax_step_without_taps_whose_model_has_that_product():
    jnp, random = ug.load("jax").numpy, np.random.default_rng(0)
    g, w = (random.normal(size=shape).astype(np.float32) for shape in [(32, 256), (32, 32, 32)])

    def forward(scale, g, w):
        spread = jnp.broadcast_to(g[:, None], (32, 32, 256))
        return scale * jnp.sum((spread @ spread.mT) * w, axis=(1, 2))

    found = ug.prepare(ug.input_grad, forward, wrt=0)((np.ones(32, np.float32), g, w * w))
    np.testing.assert_allclose(found, (g * g).sum(1) * (w * w).sum((1, 2)), rtol=1e-4)


def test_a_step_settles_a_doubtful_sample_without_running_the_model(backend):
    kit, runs = load_kit(backend), []
    t = Trial(kit(kit.flavours[0]))

    def model(w, x):
        runs.append(None)
        return t.ops.einsum(x, w)

    step = ug.prepare(ug.clipped_grad, ug.Functional(model, t.array(np.ones((16, 16)))), max_norm=1.0)
    pair = np.ones((1, 2, 16))
    step(t.array(pair))
    for gap in (2.0**-20, 2.0**-19):  # The first such batch may bring a trace.
        runs.clear()
        pair[0, 1], pair[0, 0, 0] = -1, 1 + gap  # The gradient is one row of `gap`.
        t.match(step(t.array(pair)).sample_norms, np.array([4 * gap]))
    assert not runs
