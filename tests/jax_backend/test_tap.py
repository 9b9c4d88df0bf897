"""Each rule taps what it should, and agrees with `jax.grad` of each sample."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import unigrad as ug
from unigrad import host, registry

IDS = np.array([[0, 3, 3], [-1, 9, 2], [1, -7, 0]], np.int32)


def conv(layout, **options):
    options = {"window_strides": (1,), "padding": "SAME"} | options
    return lambda w, x: lax.conv_general_dilated(x, w, dimension_numbers=layout, **options)


LAST, FIRST = ("NWC", "WIO", "NWC"), ("NCW", "OIW", "NCW")

# name: (function, the weight's shape, a sample's shape or None for ids, the kinds of tap)
USES = {
    "weight first": (lambda w, x: w @ x[0], (4, 3), (3,), "Contraction"),
    "transposed": (lambda w, x: x @ w.T, (3, 3), (2, 3), "Contraction"),
    "reshaped, then transposed": (lambda w, x: x @ w.reshape(2, 6).T, (3, 4), (6,), "Contraction"),
    "transposed, then reshaped": (lambda w, x: x @ w.T.reshape(6, 2), (3, 4), (6,), "Direct"),
    "batched weight": (lambda w, x: jnp.einsum("bhi,ohi->bho", x, w), (4, 2, 3), (2, 3), "Contraction"),
    "in jit": (jax.jit(lambda w, x: x @ w), (3, 2), (3,), "Contraction"),
    "in checkpoint": (jax.checkpoint(lambda w, x: x @ w), (3, 2), (3,), "Contraction"),
    "with itself": (lambda w, x: x * (w @ w)[0], (3, 3), (3,), "Direct"),
    "tapped and not": (lambda w, x: x @ w + w[0], (3, 3), (3,), "Contraction Direct"),
    "tapped and cut": (lambda w, x: x @ w @ lax.stop_gradient(w), (3, 3), (3,), "Contraction"),
    "channels last": (conv(LAST, window_strides=(2,), rhs_dilation=(2,)), (2, 3, 4), (7, 3), "Convolution"),
    "channels first": (conv(FIRST, feature_group_count=2), (4, 2, 3), (4, 5), "Convolution"),
    "mixed layouts": (conv(("NWC", "OIW", "CNW")), (4, 3, 2), (5, 3), "Convolution"),
    "transposed convolution": (conv(LAST, lhs_dilation=(2,), padding=[(1, 1)]), (2, 3, 4), (5, 3), "Direct"),
    "cropping": (conv(LAST, padding=[(-1, 0)]), (2, 3, 4), (5, 3), "Direct"),
    "indexing": (lambda w, i: w[i], (4, 2), None, "Lookup"),
    "take, filled": (lambda w, i: jnp.take(w, i, axis=0, fill_value=0), (4, 2, 2), None, "Lookup"),
    "take, clipped": (lambda w, i: jnp.take(w, i, axis=0, mode="clip"), (4, 2), None, "Lookup"),
    "one id at a time": (lambda w, i: jax.vmap(lambda i: w[i])(i[0]), (4, 2), None, "Lookup"),
    "columns": (lambda w, i: w[:, i], (4, 4), None, "Direct"),
}


@pytest.mark.parametrize(("function", "shape", "sample", "kinds"), USES.values(), ids=USES)
def test_rule(function, shape, sample, kinds):
    rng = np.random.default_rng(0)
    w = jnp.asarray(rng.normal(size=shape).astype(np.float32))
    x = jnp.asarray(IDS if sample is None else rng.normal(size=(3, *sample)).astype(np.float32))

    def loss(w, x):
        return jnp.sin(function(w, x)).sum()

    def kinds_of_tap(w, x):
        taps, _, _ = registry.get("jax").tap(
            lambda x, w: (loss(*w, *x)[None], []),
            [x[:, None]],
            [w],
            rules=True,
            graph=False,
            afford=lambda _: None,
        )
        assert [type(tap).__name__ for tap in taps[0]] == kinds.split()

    jax.eval_shape(kinds_of_tap, w, x)
    model = ug.Functional(lambda p, x: loss(p["w"], x), {"w": w})
    found = jax.jit(lambda x: ug.per_sample_grad(model, x, method="factored")["w"])(x)
    gradient = jax.jit(jax.grad(loss))
    np.testing.assert_allclose(found, [gradient(w, row) for row in np.asarray(x)[:, None]], rtol=1e-4, atol=1e-5)


def test_mixed_precision_gives_the_parameters_dtype():
    x = np.array([[1, 2], [3, 4]], np.float32)
    model = ug.Functional(lambda p, x: x.astype("bfloat16") @ p["w"].astype("bfloat16"), {"w": jnp.ones((2, 1))})
    found = ug.per_sample_grad(model, jnp.asarray(x), method="factored")["w"]
    assert found.dtype == jnp.float32
    np.testing.assert_array_equal(found[..., 0], x)


@pytest.mark.parametrize("steps", [1, 3])
def test_huge_results_equal_small_ones_and_stay_on_their_device(steps):
    backend, device, rng = registry.get("jax"), jax.devices()[1], np.random.default_rng(0)
    size = host.HUGE // (2 * 4 * 4)
    rows, columns = (rng.normal(size=(2, steps, n)).astype(np.float32) for n in (size, 4))
    indices = np.full((2, steps), 5, np.int32)
    product = backend.outer_product(*jax.device_put((rows, columns), device))
    np.testing.assert_allclose(product, np.einsum("ntr,ntc->nrc", rows, columns), atol=1e-5)
    scattered = backend.scatter_rows(*jax.device_put((indices, columns), device), size)
    expected = np.zeros((2, size, 4))
    expected[:, 5] = columns.sum(1)
    np.testing.assert_allclose(scattered, expected, atol=1e-6)
    assert product.devices() == scattered.devices() == {device}
