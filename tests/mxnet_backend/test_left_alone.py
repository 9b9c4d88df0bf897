"""A call leaves the model, MXNet and the user's patches as they were."""

import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import unigrad as ug
from tests.interrupts import OURS, check_unchanged, evenly
from unigrad_mxnet.runtime import writes
from unigrad_mxnet.runtime.session import session

from .cases import mx, nn
from .test_tracing import patched

nd = mx.nd
X = nd.array(np.random.default_rng(0).normal(size=(4, 3)))
CALLS = {
    "param_grad": ug.param_grad,
    "input_grad": ug.input_grad,
    "factored": ug.per_sample_grad,
    "loop": partial(ug.per_sample_grad, method="loop"),
    "jvp": lambda model, x: ug.jvp(model, x, x),
    "prepared": lambda model, x: ug.prepare(ug.per_sample_grad, model)(x),
}


class Scale(nn.Block):
    def __init__(self, before=lambda layer, x: None):
        super().__init__()
        self.before, self.w = before, self.params.get("w", shape=(1, 3), init=mx.init.Constant(2))
        self.initialize()
        self.alias = self.w.data().detach()

    def forward(self, x):
        with mx.autograd.pause():
            self.before(self, x)
        return (x * self.w.data()) ** 2


def halve(array):
    array *= 0.5


WRITES = {
    "set_data": lambda layer, x: layer.w.set_data(layer.w.data() / 2),
    "a view": lambda layer, x: halve(layer.w.data().reshape((-1,))),
    "a row": lambda layer, x: halve(layer.w.data()[0]),
    "a detached alias": lambda layer, x: halve(layer.w.data().detach()),
    "an earlier alias": lambda layer, x: halve(layer.alias),
    "from the host": lambda layer, x: layer.alias.__setitem__(slice(None), np.ones((1, 3))),
    "an optimiser's state": lambda layer, x: nd.sgd_mom_update(nd.ones((1, 3)), nd.zeros((1, 3)), layer.alias, 1, 0.5),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_weight_counts_and_is_put_back(write, call):
    layer = Scale(WRITES[write])
    got, x = CALLS[call](layer, X), X.asnumpy()
    assert_array_equal(layer.w.data().asnumpy(), [[2, 2, 2]])
    expected = {"param_grad": 2 * (x**2).sum(0, keepdims=True), "input_grad": 2 * x, "jvp": 2 * x**2}
    got = got["w"] if isinstance(got, ug.Grads) else got
    assert_allclose(got.asnumpy(), expected.get(call, 2 * x[:, None] ** 2), rtol=1e-5)


def test_a_write_by_the_loss_or_to_a_bare_array_is_put_back():
    layer, weight = Scale(), nd.full((1, 3), 2)

    def writing(array, y):
        with mx.autograd.pause():
            halve(array.detach())
        return y

    ug.param_grad(layer, X, loss=partial(writing, layer.w.data()))
    ug.input_grad(ug.Functional(lambda w, x: writing(w, x) * w, weight), X)
    assert_array_equal([layer.w.data().asnumpy(), weight.asnumpy()], np.full((2, 1, 3), 2))


@pytest.mark.parametrize("call", CALLS)
def test_an_ordinary_pass_saves_no_weights(call, monkeypatch):
    monkeypatch.delattr(writes.Guard, "save")
    CALLS[call](Scale(lambda layer, x: halve(x.astype("float64").copy() + nd.array([1], dtype="float64"))), X)


class ActNorm(nn.Block):
    """`note` says where it keeps its flag."""

    def __init__(self, note, **scale):
        super().__init__()
        self.w, self.v = self.params.get("w", shape=(1, 3), **scale), self.params.get("v", shape=(1, 3))
        self.note, self.done = note, False
        self.flag = self.params.get("flag", shape=(1,), init="zeros", grad_req="null", differentiable=note == "frozen")
        self.initialize(mx.init.One())

    def forward(self, x):
        if not (self.done if self.note == "attribute" else self.flag.data().asscalar()):
            with mx.autograd.pause():
                self.w.set_data(1 / x.abs().mean(axis=0, keepdims=True))
                if self.note != "attribute":
                    self.flag.set_data(nd.ones(1))
            self.done = self.note == "attribute"
        return x * self.w.data() * self.v.data()


LAZY = {
    **{note: partial(ActNorm, note) for note in ("attribute", "state", "frozen")},
    "no weight": partial(ActNorm, "attribute", differentiable=False),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", LAZY)
def test_a_layer_that_initialises_itself_is_lazy(kind, call):
    layer, x = LAZY[kind](), X.asnumpy()
    got, scale = CALLS[call](layer, X), 1 / np.abs(x).mean(0, keepdims=True)
    assert_allclose(layer(2 * X).asnumpy(), 2 * x * scale, rtol=1e-5)
    if call in ("factored", "loop", "prepared"):
        assert_allclose(got["v"].asnumpy()[:, 0], x * scale, rtol=1e-5)


def reinitialise(layer, x):
    layer.w.initialize(mx.init.Constant(x.abs().mean().asscalar()), force_reinit=True)


@pytest.mark.parametrize("call", ["param_grad", "loop", "prepared"])
def test_a_parameter_may_get_a_new_array_once(call):
    def once(layer, x):
        if not vars(layer).setdefault("done", False):
            reinitialise(layer, x)
        layer.done = True

    layer, x = Scale(once), X.asnumpy()
    got = CALLS[call](layer, X)["w"].asnumpy().reshape(-1, 3).sum(0)
    assert_allclose(got, 2 * np.abs(x).mean() * (x**2).sum(0), rtol=1e-5)
    assert_allclose(layer.w.data().asnumpy(), np.full((1, 3), np.abs(x).mean()), rtol=1e-5)
    layer = Scale(reinitialise)
    with pytest.raises(ug.UnsupportedError, match="gives 'w' a new one"):
        CALLS[call](layer, X)
    assert_array_equal(layer.w.data().asnumpy(), [[2, 2, 2]])


def in_a_thread(x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: x * 1).result()


KEPT = nd.zeros((1, 3))
DETOURS = {
    "a thread": in_a_thread,
    "a sparse array": lambda x: x.tostype("row_sparse").data,
    "a pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "a buffer": lambda x: (x.copyto(KEPT[:]), KEPT.copy())[1],
}


@pytest.mark.parametrize("detour", DETOURS)
def test_data_that_leaves_the_trace_is_not_frozen_into_it(detour):
    def model(w, x):
        with mx.autograd.pause():
            data = DETOURS[detour](x)
        return w["w"] * data

    step = ug.prepare(ug.per_sample_grad, ug.Functional(model, {"w": nd.ones((1, 3))}))
    for x in (X, X + 1):
        assert_allclose(step(x)["w"].asnumpy()[:, 0], x.asnumpy())


def test_a_users_patch_is_called_and_kept(monkeypatch):
    seen, native = [], nd.NDArray.reshape

    def reshape(array, *args, **kwargs):
        seen.append(args)
        return native(array, *args, **kwargs)

    def install(layer, x):
        monkeypatch.setattr(mx.autograd.Function, "__call__", reshape)
        x.reshape((-1, 1, 3))

    monkeypatch.setattr(nd.NDArray, "reshape", reshape)
    own = mx.autograd.Function.__call__
    try:
        ug.per_sample_grad(Scale(install), X, method="factored")
        assert ((-1, 1, 3),) in seen and nd.NDArray.reshape is mx.autograd.Function.__call__ is reshape
    finally:
        monkeypatch.undo()
        mx.autograd.Function.__call__ = own


def test_store_casts_to_half_precision():
    layer = Scale()
    layer.cast("float16")
    ug.clipped_grad(layer, nd.ones((2, 3), dtype="float16"), max_norm=100.0).store()
    assert_array_equal(layer.w.grad().asnumpy(), np.full((1, 3), 8, "float16"), strict=True)


def test_a_process_forked_during_another_threads_call_is_free():
    inside, forked, layer, before = threading.Event(), threading.Event(), Scale(), patched()
    handle = layer.w.data().handle
    thread = threading.Thread(
        target=ug.param_grad, args=(layer, X), kwargs={"loss": lambda y: (inside.set(), forked.wait(60), y)[2]}
    )
    thread.start()
    inside.wait(60)
    if not (child := os.fork()):
        try:
            threading.Timer(30, os._exit, [2]).start()
            right = np.allclose(ug.input_grad(layer, X).asnumpy(), 8 * X.asnumpy())
            os._exit(0 if right and patched() == before and layer.w.data().handle is handle else 1)
        finally:
            os._exit(3)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def network():
    net = nn.Sequential()
    inner = nn.HybridSequential()
    inner.add(nn.Dense(3, in_units=3), nn.BatchNorm(in_channels=3))
    net.add(inner)
    net.initialize()
    net.add(Scale(WRITES["a view"]))
    net.hybridize()
    return net


def state(net):
    arrays = [parameter.data() for parameter in net.collect_params().values()]
    blocks = [[*sorted(vars(block)), getattr(block, "_active", None)] for block in (net, net[0], net[0][0], net[1])]
    modes = mx.autograd.is_recording(), mx.autograd.is_training(), mx.util.is_np_shape(), mx.current_context()
    fields = {name: value for name, value in vars(session).items() if name != "operators"}
    return [(id(x.handle), x.asnumpy().tolist()) for x in arrays], blocks, modes, patched(), fields


INTERRUPTED = {
    "param_grad": partial(ug.param_grad, training=True),
    "layer_grad": partial(ug.layer_grad, layers="0.0"),
    "prepared": lambda net, x: ug.prepare(ug.per_sample_norm, net[0])(x),
    "hvp": lambda net, x: ug.hvp(net, x, vector=x),
}


@pytest.mark.parametrize("tries", [25, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("call", INTERRUPTED)
def test_an_interrupt_at_any_line_leaves_everything_as_it_was(call, tries):
    net = network()
    check_unchanged(lambda: INTERRUPTED[call](net, X), lambda: state(net), evenly(tries), (*OURS, "mxnet"))
