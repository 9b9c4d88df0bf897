"""Operators whose native gradient is zeros, another function's or counted twice: each is repaired or refused."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unigrad as ug

from .cases import Function, mx

nd, contrib, image = mx.nd, mx.nd.contrib, mx.nd.image
VALUES = np.random.default_rng(0).uniform(0.1, 0.9, (4, 4, 3)).astype("float32")
BOXES = nd.array([[0.1, 0.1, 0.6, 0.7], [0.2, 0.3, 0.9, 0.8], [0.0, 0.2, 0.5, 0.9]])


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def assert_differences(function, array):
    """Against central differences of the plain function, whose values must stay too."""
    rng, plain = np.random.default_rng(1), function(array(VALUES)).asnumpy()
    weights, direction = (rng.normal(size=shape).astype("float32") for shape in (plain.shape, VALUES.shape))
    value, got = ug.input_grad(function, array(VALUES), loss=lambda y: (y * array(weights)).sum(), with_value=True)
    up, down = ((function(array(VALUES + step * direction)).asnumpy() * weights).sum() for step in (2e-3, -2e-3))
    assert_allclose(value.output.asnumpy(), plain, rtol=1e-5)
    assert_allclose((got.asnumpy() * direction).sum(), (up - down) / 4e-3, rtol=5e-3)


@pytest.mark.parametrize("function", [image.flip_left_right, image.flip_top_bottom, image.to_tensor])
def test_images(function):
    assert_differences(function, nd.array)


NUMPY = {
    "var": lambda x: mx.np.var(x, axis=1, ddof=1),
    "std": lambda x: x.std(axis=(0, 2), keepdims=True),
    "whole std": mx.np.std,
    "where, scalar first": lambda x: mx.np.where(mx.np.array(VALUES) > 0.5, 1.0, x),
    "where, scalar last": lambda x: mx.np.where(mx.np.array(VALUES) > 0.5, x, 1.0),
    "atleast_3d": lambda x: mx.np.atleast_3d(x[0]),
    "tied maxima": lambda x: mx.np.stack([x, x]).max(),
    "tied minima": lambda x: mx.np.stack([x, x]).min(axis=0),
}


@pytest.mark.parametrize("name", NUMPY)
def test_numpy_operators(name, numpy_mode):
    assert_differences(NUMPY[name], mx.np.array)


@pytest.mark.parametrize("options", [{}, {"pad": (1, 1)}, {"stride": (2, 2), "pooling_convention": "full"}])
@pytest.mark.parametrize("pool", [nd.Pooling, nd.Pooling_v1])
def test_pooling_counts_tied_maxima_once(pool, options):
    """On a constant image each window is that constant, or else a padding zero."""
    for level in (1, -1):
        x, function = nd.full((1, 2, 3, 3), level), partial(pool, kernel=(2, 2), **options)
        value, got = ug.input_grad(function, x, with_value=True)
        assert_array_equal(value.output.asnumpy(), function(x).asnumpy())
        assert got.asnumpy().sum() == (function(x).asnumpy() == level).sum()


@pytest.mark.parametrize("prepared", [False, True])
def test_tied_extremes_keep_their_values(prepared):
    x = np.array([[0.1, 0.1, 0.1, -1], [-3e38, -3e38, -np.inf, -np.inf], [np.inf, np.inf, 0, 0]], "float32")
    expected = [[1 / 3, 1 / 3, 1 / 3, 0], [0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0]]
    for sign, function in ((1, lambda x: x.max(axis=1)), (-1, lambda x: nd.min(x, axis=0, exclude=True))):
        call = ug.prepare(ug.input_grad, function) if prepared else partial(ug.input_grad, function)
        value, got = call(nd.array(sign * x), with_value=True)
        assert_array_equal(value.output.asnumpy(), sign * x.max(axis=1))
        assert_allclose(got.asnumpy(), expected, rtol=1e-6)


def test_the_namespace_shares_tied_maxima():
    assert_allclose(ug.input_grad(lambda x: ug.namespace(x).max(x), nd.ones(4)).asnumpy(), [0.25] * 4)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("hybridized", [False, True])
def test_the_sigmoid_loss_of_numpy_arrays_at_zero(hybridized, weighted, numpy_mode):
    loss, labels = mx.gluon.loss.SigmoidBCELoss(), mx.np.array([[1], [0]])
    loss.hybridize(hybridized)
    weights = (None, mx.np.array([[3]])) if weighted else ()
    got = ug.input_grad(lambda x: loss(x, labels, *weights), mx.np.zeros((2, 1)))
    assert_allclose(got.asnumpy(), [[-1.5 if weighted else -0.5], [0.5]])


def test_the_sigmoid_loss_in_an_exported_graph_at_zero():
    x, y = mx.sym.var("x"), mx.sym.var("y")
    block = mx.gluon.SymbolBlock(mx.gluon.loss.SigmoidBCELoss()(x, y) + mx.sym.abs(x).sum(axis=1), [x, y])
    got = ug.input_grad(lambda x: block(x, nd.array([[1], [0]])), nd.zeros((2, 1)))
    assert_allclose(got.asnumpy(), [[-0.5], [0.5]])


REFUSED = {
    "_contrib_box_iou": lambda x: contrib.box_iou(x, BOXES),
    "_contrib_box_decode": lambda x: contrib.box_decode(x.expand_dims(0), BOXES[:1].tile((x.shape[0], 1))[None]),
    "_contrib_ROIAlign": lambda x: contrib.ROIAlign(nd.ones((1, 1, 4, 4)), nd.concat(0 * x[:, :1], x), (2, 2), 1),
    "_image_resize": lambda x: image.resize(x.reshape((-1, 4, 1)), (2, 2)),
}
CALLS = [
    ug.input_grad,
    ug.param_grad,
    ug.jacobian,
    lambda model, x: ug.jvp(model, x, x),
    lambda model, x: ug.hvp(model, x, vector=ug.parameters(model), params="*"),
    *(partial(ug.per_sample_grad, method=method) for method in ("auto", "loop")),
    lambda model, x: ug.prepare(ug.per_sample_norm, model)(x),
]


def on_a_second_path(function):
    block = Function(lambda F, x, w: (x * w).sum() + function(x * w).sum(), w=(1, 4))
    block.initialize(mx.init.One())
    return block


@pytest.mark.parametrize("name", REFUSED)
def test_a_missing_derivative_raises_in_every_call(name):
    for call in CALLS:
        with pytest.raises(ug.UnsupportedError, match=name):
            call(on_a_second_path(REFUSED[name]), BOXES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: contrib.box_iou(x.detach(), BOXES),
        lambda x: contrib.box_iou(x, BOXES) > 0.5,
        lambda x: contrib.ROIAlign(0 * x.reshape((1, 1, -1, 4)), nd.array([[0, 0, 0, 1, 1]]), (2, 2), 1),
    ],
)
def test_such_an_operator_is_allowed_where_no_gradient_needs_it(function):
    assert_allclose(ug.per_sample_grad(on_a_second_path(function), BOXES)["w"].asnumpy()[:, 0], BOXES.asnumpy())
    assert_allclose(ug.input_grad(on_a_second_path(function), BOXES).asnumpy(), np.ones((3, 4)))
