"""What is particular to Gluon's blocks: hybridizing, parameters and state."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unigrad as ug

from .cases import CASES, Function, build, chain, mx, nn, rnn

nd = mx.nd


class Modal(mx.gluon.HybridBlock):
    """Like a GluonCV detector, it returns something else while it records."""

    def hybrid_forward(self, F, x, scale=None):
        return x * x * scale if mx.autograd.is_recording() else x


def test_a_call_leaves_the_graph_cache_empty():
    block, x = Modal(), nd.array([3.0])
    block.hybridize(static_alloc=True)
    assert ug.input_grad(block, (x, nd.array([2.0])), wrt=0).asscalar() == 12
    assert block(x).asscalar() == 3


def test_a_graph_cached_for_other_arguments_is_neither_used_nor_replaced():
    block, x = Modal(), nd.array([3.0])
    block.hybridize()
    block(x)
    assert ug.input_grad(block, (x, nd.array([2.0])), wrt=0).asscalar() == 12
    assert block(x).asscalar() == 3


def test_a_cached_graph_is_the_function():
    factor = [2]
    block = Function(lambda F, x: x * factor[0])
    block.hybridize()
    block(nd.ones(1))
    factor[0] = 5
    assert ug.input_grad(block, nd.ones(1)).asscalar() == block(nd.ones(1)).asscalar() == 2


def test_an_exported_model(tmp_path):
    block, x = build(CASES["CNN"], hybridized=True)
    block.export(str(tmp_path / "net"))
    loaded = mx.gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), "data", str(tmp_path / "net-0000.params"))
    assert_allclose(ug.input_grad(loaded, x).asnumpy(), ug.input_grad(block, x).asnumpy(), atol=1e-6)
    got, expected = (ug.per_sample_norm(model, x, method="factored").asnumpy() for model in (loaded, block))
    assert_allclose(got, expected, rtol=1e-5)


def test_an_exported_model_that_lacks_an_input():
    a, b = mx.sym.var("a"), mx.sym.var("b")
    with pytest.raises(ug.UnigradError, match=r"got 1 .* one array for each"):
        ug.input_grad(mx.gluon.SymbolBlock(a * b, [a, b]), nd.ones(2))


def test_a_hybridized_parent_that_infers_a_recurrent_state():
    net, x = chain(rnn.GRU(3, layout="NTC")), nd.random.normal(shape=(2, 4, 5))
    net.initialize()
    expected = ug.input_grad(net, x).asnumpy()
    net.hybridize()
    assert_allclose(ug.input_grad(net, x).asnumpy(), expected, atol=1e-7)


def test_assign_after_inference_has_rearranged_a_kernel():
    layer = nn.Conv1D(24, 3, padding=1)
    layer.initialize()
    layer(nd.ones((1, 48, 10))).wait_to_read()
    values = np.random.default_rng(0).normal(size=(24, 48, 3)).astype("float32")
    ug.assign(layer, {"weight": values})
    assert_array_equal(layer.weight.data().asnumpy(), values)


def test_running_statistics_move_as_in_a_native_training_step():
    (ours, x), (native, _) = (build(CASES["BatchNorm-wide"]) for _ in range(2))
    with mx.autograd.record():
        y = native(x)
    y.backward()
    ug.jacobian(ug.Functional(lambda net, x: net(x).sum(axis=(1, 2, 3)), ours), x, training=True, update_state=True)
    for name in ("running_mean", "running_var"):
        assert_allclose(*(getattr(net[1], name).data().asnumpy() for net in (ours, native)), rtol=1e-5, atol=1e-7)


class Counting(mx.gluon.Block):
    def __init__(self, **options):
        super().__init__()
        self.count = self.params.get("count", shape=(2,), init="ones", **options)

    def forward(self, x):
        with mx.autograd.pause():
            self.count.data()[:] += 1
        return x * self.count.data()


@pytest.mark.parametrize("options", [{"differentiable": False}, {"grad_req": "null"}, {}])
def test_what_a_block_writes_to_its_parameters_is_undone(options):
    block = Counting(**options)
    block.initialize()
    assert_array_equal(ug.input_grad(block, nd.ones(2)).asnumpy(), [2, 2])
    assert_array_equal(block.count.data().asnumpy(), [1, 1])


def test_state_of_a_users_block_can_be_kept():
    block = Counting(differentiable=False)
    block.initialize()
    ug.input_grad(block, nd.ones(2), update_state=True)
    assert_array_equal(block.count.data().asnumpy(), [2, 2])


def test_names_of_shared_and_unnamed_parameters():
    first = nn.Dense(2, in_units=2)
    net = chain(first, nn.Dense(2, in_units=2, params=first.params), Function(lambda F, x: x))
    net[2].params.get("spare", shape=(1,))
    net.initialize()
    assert list(ug.parameters(net)) == ["0.weight", "0.bias", "2.spare"]


def test_a_trainer_steps_with_stored_gradients():
    layer = nn.Dense(1, in_units=2, use_bias=False)
    layer.initialize("ones")
    ug.param_grad(layer, nd.array([[1, 2]])).store()
    mx.gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": 1}).step(1)
    assert_array_equal(layer.weight.data().asnumpy(), [[0, -1]])


def test_a_native_backward_pass_through_a_gradient():
    layer = nn.Dense(1, in_units=2, activation="tanh")
    layer.initialize("ones")
    layer.weight.grad_req = "null"
    with mx.autograd.record():
        penalty = ug.input_grad(layer, nd.array([[0.25, 0.25]]), create_graph=True).sum()
    penalty.backward()
    assert_allclose(layer.bias.grad().asnumpy(), [-4 * np.tanh(0.5) / np.cosh(0.5) ** 2], rtol=1e-5)


def test_an_uninitialised_block_is_named():
    with pytest.raises(ValueError, match=r"'0\.weight'.*initialize"):
        ug.input_grad(chain(nn.Dense(2)), nd.ones((1, 2)))


def test_numpy_semantics():
    mx.npx.set_np()
    try:
        net = chain(nn.Dense(1, in_units=2, activation="relu"))
        net.initialize("ones")
        x = mx.np.array([[1, 2], [3, 4]])
        for hybridized in (False, True):
            net.hybridize(hybridized)
            got = ug.input_grad(net, x, loss=lambda y: (y**2).sum())
            assert isinstance(got, mx.np.ndarray)
            assert_array_equal(got.asnumpy(), [[6, 6], [14, 14]])
            assert_array_equal(ug.per_sample_grad(net, x)["0.weight"].asnumpy(), [[[1, 2]], [[3, 4]]])
            assert_array_equal(ug.jacobian(net, x, batched=True).asnumpy(), np.ones((2, 1, 2)))
    finally:
        mx.npx.reset_np()
