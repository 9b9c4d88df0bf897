"""Native faults that the sweep cannot see, each against a closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import unigrad as ug

from .cases import Function, mx, nn, rnn

nd = mx.nd


def test_max_pooling_of_a_view():
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 4)).astype("float32")
    windows = x.reshape(6, 2, 2, 2, 2)
    expected = windows == windows.max(axis=(2, 4), keepdims=True)
    got = ug.input_grad(lambda x: nn.MaxPool2D()(x.reshape((6, 1, 4, 4))), nd.array(x))
    assert_allclose(got.asnumpy(), expected.reshape(x.shape))


def test_a_bias_that_the_model_computes_gets_its_gradient_without_the_weight():
    weight = nd.ones((3, 2))
    got = ug.input_grad(lambda b: nd.FullyConnected(nd.ones((4, 2)), weight, 2 * b, num_hidden=3), nd.ones(3))
    assert_allclose(got.asnumpy(), [8, 8, 8])


def test_selu_below_zero():
    x = np.array([-2, -0.5, 1], "float32")
    expected = 1.0507009873554805 * np.where(x > 0, 1, 1.6732632423543772 * np.exp(x))
    assert_allclose(ug.input_grad(nn.SELU(), nd.array(x)).asnumpy(), expected, rtol=1e-6)


def test_average_pooling_over_the_edge():
    got = ug.input_grad(nn.AvgPool2D(2, ceil_mode=True), nd.ones((1, 1, 2, 3)))
    assert_allclose(got.asnumpy()[0, 0], [[0.25, 0.25, 0.5]] * 2)


@pytest.mark.parametrize("options", [{}, {"target_shape": (3, 3)}])
def test_kernel_of_a_transposed_convolution(options):
    layer = Function(
        lambda F, x, w: F.Deconvolution(x, w, kernel=(2, 2), num_filter=4, no_bias=True, **options), w=(4, 4, 2, 2)
    )
    layer.initialize()
    assert_allclose(ug.param_grad(layer, nd.ones((3, 4, 2, 2)))["w"].asnumpy(), np.full((4, 4, 2, 2), 12))


def test_product_at_two_zeros_to_second_order():
    assert_allclose(ug.input_grad(nd.prod, nd.array([0, 2, 3])).asnumpy(), [6, 0, 0])
    assert_allclose(ug.hvp(nd.prod, nd.array([0, 0, 3]), vector=nd.array([1, 2, 4])).asnumpy(), [6, 3, 0])


def test_every_row_through_a_determinant():
    a = np.array([[2, 1], [0.5, 3]])
    got = ug.jacobian(lambda a: nd.linalg.det(a) * nd.array([1, 2, 3]), nd.array(a), mode="reverse")
    expected = np.linalg.det(a) * np.linalg.inv(a).T
    assert_allclose(got.asnumpy(), [expected, 2 * expected, 3 * expected], rtol=1e-5)


def test_sort_and_batch_take():
    x = nd.array([[3, 1, 2]])
    assert_allclose(ug.input_grad(nd.sort, x, cotangent=nd.array([[1, 2, 3]])).asnumpy(), [[3, 1, 2]])
    picked = ug.input_grad(lambda x: nd.batch_take(x, nd.array([2], dtype="int32")), x)
    assert_allclose(picked.asnumpy(), [[0, 0, 1]])


def test_an_output_that_is_returned_twice_counts_twice():
    ones = nd.ones(2)
    assert_allclose(ug.input_grad(lambda x: (x * 3,) * 2, ones, cotangent=(ones, ones)).asnumpy(), [6, 6])


def test_a_custom_function_whose_first_input_needs_no_gradient():
    class Product(mx.autograd.Function):
        def forward(self, a, b):
            self.save_for_backward(a, b)
            return a * b

        def backward(self, g):
            a, b = self.saved_tensors
            return g * b, g * a

    assert_allclose(ug.input_grad(lambda x: Product()(nd.array([2, 5]), x), nd.ones(2)).asnumpy(), [2, 5])


@pytest.mark.parametrize(
    "cut",
    [
        nd.BlockGrad,
        nd.ones_like,
        lambda x: x > 0,
        lambda x: x.astype("int32").astype("float32"),
        nd.argsort,
        lambda x: nd.random.multinomial(x / 3, dtype="float32"),
        nd.random.uniform_like,
        lambda x: nd.random.normal(x, x),
    ],
)
def test_an_operator_with_a_gradient_of_zeros_is_a_cut(cut):
    with pytest.raises(ug.DisconnectedError):
        ug.input_grad(lambda x: cut(x) * 2, nd.array([1, 2]))


@pytest.mark.parametrize("prepared", [False, True])
def test_a_cut_lets_no_nan_through(prepared):
    def model(x):
        return x * nd.BlockGrad(nd.sqrt(x)) + x

    step = ug.prepare(ug.input_grad, model) if prepared else lambda x: ug.input_grad(model, x)
    assert_allclose(step(nd.array([0, 4])).asnumpy(), [1, 3])


@pytest.mark.parametrize("classes", [3, 300])
def test_cross_entropy_keeps_a_nan_in_its_row(classes):
    logits = np.zeros((2, classes), "float32")
    logits[0, 0], logits[1, 0] = np.nan, -np.inf
    got = ug.input_grad(lambda x: x, nd.array(logits), nd.array([1, 1], dtype="int32"), loss="cross_entropy").asnumpy()
    assert np.isnan(got[0]).all()
    assert_allclose(got[1, 2:], 0.5 / (classes - 1), rtol=1e-5)


RANDOM = {
    "dropout": lambda F, x: F.Dropout(x, p=0.5),
    "dropout-axes": lambda F, x: F.Dropout(x, p=0.5, axes=(1,)),
    "rrelu": lambda F, x: F.LeakyReLU(x, act_type="rrelu")[0],
    "noise": lambda F, x: x * F.random.normal_like(x),
}


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("hybridized", [False, True])
def test_a_random_layer_is_differentiated_with_its_own_draws(name, hybridized):
    """Each is linear for a given draw, so the output tells the gradient."""
    layer = Function(lambda F, x, w: RANDOM[name](F, F.broadcast_mul(x, w)), w=(1, 2, 32))
    layer.initialize("ones")
    layer.hybridize(hybridized)
    x = -nd.ones((4, 2, 32))
    for training in (False, True):
        value, got = ug.input_grad(layer, x, training=training, with_value=True)
        assert_allclose(got.asnumpy(), -value.output.asnumpy(), rtol=1e-6)
    step, rows = ug.prepare(ug.per_sample_grad, layer, training=True, with_value=True, method="factored"), []
    for _ in range(2):
        value, got = step(x)
        assert_allclose(got["w"].asnumpy()[:, 0], value.output.asnumpy(), rtol=1e-6)
        rows += [row.tobytes() for row in got["w"].asnumpy()]
    assert len(set(rows)) == 8


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_recurrent_dropout_is_that_of_a_plain_call(dtype, create_graph):
    """oneDNN, which takes float32, ignores it."""
    plain, dropping = (rnn.LSTM(4, 2, dropout=p, input_size=3, dtype=dtype) for p in (0, 0.5))
    plain.initialize(mx.init.Normal(0.5))
    dropping.initialize()
    ug.assign(dropping, ug.parameters(plain))
    x = nd.random.normal(shape=(5, 2, 3), dtype=dtype)
    expected = ug.input_grad(plain, x).asnumpy()
    for training in (False, True):
        with mx.autograd.pause(train_mode=training):
            same = np.allclose(dropping(x).asnumpy(), plain(x).asnumpy(), atol=1e-5)
        got = ug.input_grad(dropping, x, training=training, create_graph=create_graph)
        assert np.allclose(got.asnumpy(), expected, atol=1e-5) == same


@pytest.mark.parametrize("name", ["round", "rint", "floor", "ceil", "trunc", "fix", "sign"])
def test_rounding_a_sum_gives_true_zeros(name):
    def model(a, b):
        return getattr(nd, name)(nd.elemwise_add(a, b))

    inputs = nd.array([0.3, np.inf]), nd.array([1.0, 2.0])
    for value, gradients in (
        ug.input_grad(model, inputs, with_value=True),
        ug.prepare(ug.input_grad, model, with_value=True)(inputs),
    ):
        assert_allclose(value.output.asnumpy(), model(*inputs).asnumpy())
        assert_allclose([g.asnumpy() for g in gradients], np.zeros((2, 2)))


STEPS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_last_step_without_lengths(axis):
    value, gradient = ug.input_grad(lambda x: nd.SequenceLast(x, axis=axis), STEPS, backend="mxnet", with_value=True)
    expected = np.zeros_like(STEPS)
    np.moveaxis(expected, axis, 0)[-1] = 1
    np.testing.assert_array_equal(value.output, STEPS.take(-1, axis))
    np.testing.assert_array_equal(gradient, expected)


@pytest.mark.parametrize("operator", ["SequenceLast", "SequenceMask", "SequenceReverse"])
@pytest.mark.parametrize("lengths", [None, [2, 4]])
def test_sequence_operators_against_finite_differences(operator, lengths):
    options = {"sequence_length": nd.array(lengths), "use_sequence_length": True} if lengths else {}
    assert ug.check_grad(lambda x: getattr(nd, operator)(x, **options), STEPS, backend="mxnet").ok


# Each works on NumPy arrays too, which tell what it reads.
FROM_THE_END = {
    "rows": lambda x: x[[-1, 0, -1]],
    "columns": lambda x: x[:, [-1, -3]],
    "elements": lambda x: x[[-1, 0], [1, -2]],
}


@pytest.mark.parametrize("name", FROM_THE_END)
def test_negative_indices(name):
    read, x = FROM_THE_END[name], nd.ones((4, 5))
    expected = np.bincount(read(np.arange(20).reshape(4, 5)).ravel(), minlength=20).reshape(4, 5)
    assert_allclose(ug.input_grad(read, x).asnumpy(), expected)
    assert_allclose(ug.input_grad(read, x, create_graph=True).asnumpy(), expected)
    assert_allclose(ug.prepare(ug.input_grad, read)(x).asnumpy(), expected)


@pytest.mark.parametrize("method", ["vmap", "loop"])
def test_negative_indices_that_differ_between_samples(method):
    layer = Function(lambda F, x, w: F.gather_nd(w, F.transpose(x)), w=(2, 3))
    layer.initialize()
    layer.hybridize()
    got = ug.per_sample_grad(layer, nd.array([[-1, -1], [0, -3], [-2, 1]], dtype="int32"), method=method)
    assert_allclose(got["w"].asnumpy().reshape(3, 6), np.eye(6)[[5, 0, 1]])


def test_a_value_that_scatter_nd_drops_gets_no_gradient():
    def scatter(x):
        return nd.scatter_nd(x.reshape((3, 2)), nd.array([[1, 1, 0]]), shape=(2, 2))

    x = nd.arange(1, 7).reshape((1, 6))
    kept = np.isin(x.asnumpy(), scatter(x).asnumpy())
    assert kept.sum() == 4
    for call in (
        lambda x: ug.input_grad(scatter, x, loss=nd.square),
        ug.prepare(ug.input_grad, scatter, loss=nd.square),
    ):
        assert_allclose(call(x).asnumpy(), 2 * x.asnumpy() * kept)
    assert_allclose(ug.hvp(scatter, x, loss=nd.square, vector=nd.ones((1, 6))).asnumpy(), 2 * kept)
