"""Faults that users meet in native code, most of them silent there."""

from __future__ import annotations

from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np

import unigrad as ug

from ..calls import CALLS, run_call
from ..case import Case, floats
from ..check import SOURCES, Check, cases, every, mutable, plainest, scenario, untraced
from ..kit import Kit
from ..nets import EPSILON, BatchNorm, Dense, Dropout, Net, Same
from ..trial import Trial, in_fresh_process, require
from .layers import MLP, NORMALISED, SAMPLE_CALLS, SCALED, SEQUENCES, VECTORS
from .slopes import WAYS, X, call_by

A = np.array([1.0, 2, 3])
WIDE_DROPOUT = Case(
    "wide_dropout", Net(lambda m, x: m.drop(x), drop=Dropout(0.5)), (floats(3, 64, low=1, high=2),), None
)


@scenario("pitfall", flavours=every, prepared=True)
def default_mode_is_a_plain_call(t: Trial) -> None:
    s = t.build(Case("plain", Net(lambda m, x: m.norm(x), norm=BatchNorm(4)), (VECTORS,), None))
    w = s.case.net.weights(s.oracle.weights)["norm"]
    s.expect(np.tile(w["scale"] / np.sqrt(w["variance"] + EPSILON), (3, 1)), ug.input_grad)


@scenario("pitfall", flavours=every, prepared=True)
def mode_holds_for_one_call(t: Trial) -> None:
    inference, training = t.build(NORMALISED), t.build(replace(NORMALISED, training=True))
    inference.expect(training.oracle.input_grad, ug.input_grad, training=True)
    inference.expect(inference.oracle.input_grad, ug.input_grad)
    inference.expect(inference.oracle.input_grad, ug.input_grad, training=False)


@scenario("pitfall", each=("input_grad", "jacobian", "jvp"), flavours=every, prepared=True)
def dropout_has_one_mask(t: Trial, op: str) -> None:
    """The derivative belongs to the output that comes with it."""
    s = t.build(replace(WIDE_DROPOUT, inputs=(floats(2, 12, low=1, high=2),), training=True))
    data = (s.x, t.array(np.ones((2, 12)))) if op == "jvp" else (s.x,)
    with t.unchanged(s.model):
        value, result = t.bind(getattr(ug, op), s.model, with_value=True, **s.options)(*data)
    mask = 2.0 * (t.kit.numpy(value.output) != 0)
    require(0 < mask.mean() < 2, "dropout is not in training mode")
    t.match(result, np.diag(mask.ravel()).reshape(2, 12, 2, 12) if op == "jacobian" else mask)


@scenario("pitfall", each=("auto", "factored", "vmap", "loop"), flavours=mutable, prepared=True)
def dropout_mask_per_sample(t: Trial, method: str) -> None:
    net = Net(lambda m, x: m.drop(m.fc(x)), fc=Dense(1, 64), drop=Dropout(0.5))
    s = t.build(Case("masks", net, (floats(3, 1),), None))
    value, grads = t.bind(ug.per_sample_grad, s.model, training=True, with_value=True, method=method)(s.x)
    masks = 2.0 * (t.kit.numpy(value.output) != 0)
    t.match(grads["fc.bias"], masks)
    require(len({row.tobytes() for row in masks}) == 3, "two samples drew the same mask")
    options = {"training": True, "with_value": True, "method": method, "params": "fc.bias"}
    value, clipped = t.bind(ug.clipped_grad, s.model, max_norm=1.0, **options)(s.x)
    masks = 2.0 * (t.kit.numpy(value.output) != 0)
    norms = np.linalg.norm(masks, axis=1)
    t.match((clipped["fc.bias"], clipped.sample_norms), ((masks / norms[:, None]).sum(0), norms))


@scenario("pitfall", each=lambda kit: [f"{pause}.{way}" for pause in kit.pauses for way in WAYS], prepared=True)
def recording_is_off(t: Trial, variant: str) -> None:
    pause, _, way = variant.partition(".")
    expected, call = call_by(t, way, lambda x: x * x, 2 * X)
    with t.kit.pauses[pause]():
        result = call()
    t.match(result, expected)


@scenario("pitfall", flavours=every, prepared=True)
def repeated_backward_passes(t: Trial) -> None:
    """One row at a time over one retained graph, of which a pass may overwrite what the next one reads."""

    def gated(m: Any, x: Any) -> Any:
        value, gate = m.split(m.fc(x))
        return m.tanh(value) * m.sigmoid(gate)

    case = Case("gated", Net(gated, fc=Dense(4, 4)), (floats(2, 4),))
    run_call(t, case, CALLS["jacobian.reverse"].varied(chunk_size=1))


@scenario("pitfall", flavours=every, prepared=True)
def tied_layer(t: Trial) -> None:
    net = Net(lambda m, x: m.again(m.fc(x)), fc=Dense(1, 1, bias=False), again=Same("fc"))
    s = t.build(Case("tied", net, (floats(1, 1),), None))
    (name,) = s.layout
    model = ug.assign(s.model, t.array([3]))
    t.expect({name: np.array([[12]])}, ug.param_grad, model, t.array([[2]]))


def _signed(rng: np.random.Generator) -> np.ndarray:
    return floats(3, 4, low=0.5, high=1.5)(rng) * rng.permutation([1, -1, 1])[:, None]


def _branch(m: Any, x: Any) -> Any:
    return m.tanh(m.up(x) if m.number(x) > 0 else m.down(x))


def _eager(kit: type[Kit]) -> list[str]:
    return list(untraced(kit))[:1]


BRANCHES = Case("branches", Net(_branch, up=Dense(4, 2), down=Dense(4, 2)), (_signed,))
NUMBER = Case("item", Net(lambda m, x: m.tanh(m.fc(x) * m.number(x)), fc=Dense(4, 2)), (VECTORS,))
_BY_SAMPLE = "per_sample_grad per_sample_grad.loop per_sample_norm clipped_grad grad_gram jacobian.params.batched"
cases("pitfall", [BRANCHES, NUMBER], f"param_grad {_BY_SAMPLE}", "per_sample_grad clipped_grad", _eager)


def _masked_attention(m: Any, x: Any, mask: Any) -> Any:
    scores = m.matmul(m.query(x), m.transpose(x, (0, 2, 1)))
    return m.matmul(m.softmax(m.where_positive(mask, scores, scores * 0 - 30)), m.value(x))


def _padding_masks(rng: np.random.Generator) -> np.ndarray:
    """Each sample has a length of its own, and attends to nothing beyond it."""
    lengths = rng.permutation([2, 3, 5])
    return (np.arange(5) < lengths[:, None, None]).repeat(5, 1).astype(int)


PADDED = Case("padding_mask", Net(_masked_attention, query=Dense(4, 4), value=Dense(4, 2)), (SEQUENCES, _padding_masks))
cases("pitfall", [PADDED], f"input_grad param_grad {SAMPLE_CALLS}", "per_sample_grad per_sample_grad.vmap")


def _around(name: str) -> Case:
    def forward(m: Any, x: Any) -> Any:
        wrap = getattr(m, name)
        return m.b(wrap(lambda h: m.tanh(m.b(h)), m.a(x)) if "checkpoint" in name else wrap(m.a(x)))

    return Case(name, Net(forward, a=Dense(4, 2), b=Dense(2, 2)), (VECTORS,))


for _name in ("checkpoint", "reentrant_checkpoint", "custom_cube", "sine_loop"):
    cases(
        "pitfall",
        [_around(_name)],
        f"input_grad param_grad jacobian {_BY_SAMPLE}",
        "param_grad per_sample_grad",
        lambda kit, name=_name: _eager(kit) if hasattr(kit.ops, name) else (),  # type: ignore[misc]
    )


FIVE = replace(MLP, name="five", inputs=(floats(5, 4),))
_CHUNKED = ("per_sample_grad", "clipped_grad", "grad_gram", "jacobian", "jacobian.batched")


@scenario(
    "pitfall",
    each=[f"{size}.{call}" for size in (1, 2, 5, 8) for call in _CHUNKED],
    prepared=True,
    quick=[f"2.{call}" for call in _CHUNKED],
)
def chunk_size(t: Trial, variant: str) -> None:
    size, _, call = variant.partition(".")
    run_call(t, FIVE, CALLS[call].varied(chunk_size=int(size)))


cases(
    "pitfall",
    [replace(MLP, name="batch_of_one", inputs=(floats(1, 4),))],
    f"{SAMPLE_CALLS} jacobian.batched",
    "per_sample_grad",
)


@scenario("pitfall", flavours=every, prepared=True)
def empty_batch(t: Trial) -> None:
    """NumPy arrays, as not every framework can hold an empty one."""
    s = t.build(MLP)
    x, y, none = np.zeros((0, 4)), np.zeros(0, int), s.oracle.per_sample_grad[:0]
    with t.unchanged(s.model):
        t.match(t.bind(ug.per_sample_grad, s.model, loss=MLP.loss)(x, y), s.named(none), numpy=True)
        t.match(t.bind(ug.per_sample_norm, s.model, loss=MLP.loss)(x, y), np.zeros(0), numpy=True)
        t.match(t.bind(ug.grad_gram, s.model, loss=MLP.loss)(x, y), np.zeros((0, 0)), numpy=True)
        t.match(t.bind(ug.clipped_grad, s.model, loss=MLP.loss, max_norm=1)(x, y), s.named(none.sum(0)), numpy=True)
        t.match(t.bind(ug.jacobian, s.model, batched=True)(x), np.zeros((0, 2, 4)), numpy=True)


@scenario("pitfall", prepared=True)
def second_derivative_of_log(t: Trial) -> None:
    t.expect(np.array([-0.375]), ug.hvp, lambda x: 0.5 * t.ops.log(x), t.array([2]), vector=t.array([3]))


@scenario("pitfall", prepared=True)
def float64_stays_float64(t: Trial) -> None:
    function, x = (lambda x: (x - 1) ** 2), np.array([1 + 2.0**-30])
    for op, answer in ((ug.input_grad, [2.0**-29]), (ug.jacobian, [[2.0**-29]])):
        with t.unchanged(function, x):
            t.match(t.bind(op, function, backend=t.kit.name)(x), np.array(answer), "float64", numpy=True)


@scenario("pitfall", prepared=True)
def python_float(t: Trial) -> None:
    slope = t.bind(ug.input_grad, lambda x: x * x, backend=t.kit.name)(3.0)
    require(np.ravel(slope).tolist() == [6], f"the slope of x * x at 3.0 is 6, not {slope!r}")
    _, slope = t.bind(ug.input_grad, lambda x, c: x * c)((t.array(A), 2.0))
    t.match(slope, A.sum())


@scenario("pitfall", each=lambda kit: [name for name in kit.dtypes if "float16" in name], flavours=every, prepared=True)
def half_precision(t: Trial, dtype: str) -> None:
    model = ug.assign(t.build(replace(SCALED, dtype=dtype)).model, t.array([1, 1], dtype))
    x = np.array([[300.0, 400], [3, 4]])  # the first row's squares overflow float16
    t.match(t.bind(ug.input_grad, model)(t.array(x, dtype)), 1 + 0 * x, dtype)
    t.match(t.bind(ug.per_sample_grad, model)(t.array(x, dtype)), {"w": x}, dtype)
    norms = t.bind(ug.per_sample_norm, model)(t.array(x, dtype))
    t.match(t.kit.numpy(norms).astype("float32"), np.array([500, 5]), numpy=True, like=dtype)
    clipped = t.bind(ug.clipped_grad, model, max_norm=5)(t.array(x, dtype))
    t.match(clipped, {"w": np.array([6, 8])})


@scenario("pitfall", each=("auto", "factored", "vmap", "loop"), flavours=every, prepared=True, quick=("auto",))
def nan_stays_in_its_row(t: Trial, method: str) -> None:
    s = t.build(MLP)
    x, rows = s.oracle.inputs[0].copy(), s.oracle.per_sample_grad.copy()
    x[1], rows[1] = np.nan, np.nan
    s.x = t.array(x)
    s.expect(s.named(rows), ug.per_sample_grad, method=method)
    s.expect(np.linalg.norm(rows, axis=1), ug.per_sample_norm, method=method)
    s.expect(rows @ rows.T, ug.grad_gram, method=method)
    s.expect(np.where(np.isnan(x), np.nan, s.oracle.input_grad), ug.input_grad)
    s.refuses(ValueError, "1", ug.clipped_grad, max_norm=1.0, method=method)


@scenario("pitfall", flavours=lambda kit: plainest(kit) if kit.lazy_dense else (), prepared=True)
def lazy_layer(t: Trial) -> None:
    make, x = type(t.kit).lazy_dense, np.arange(6.0).reshape(2, 3)
    assert make is not None
    for op, rows in ((ug.param_grad, x.sum(0)), (ug.per_sample_grad, x)):
        grads = t.bind(op, make(1))(x)
        kernel = next(g for name, g in grads.items() if name != "bias")
        t.match(
            (kernel.reshape(rows.shape), grads["bias"]),
            (rows, (2 if rows.ndim == 1 else 1) + 0 * rows[..., :1]),
            numpy=True,
        )


cases(
    "pitfall",
    [replace(MLP, name="wrapped")],
    f"input_grad param_grad jacobian jvp {_BY_SAMPLE}",
    quick="",
    flavours=lambda kit: kit.wrappers,
)


@scenario("pitfall", flavours=lambda kit: kit.wrappers, quick="all")
def wrappers_keep_inner_names(t: Trial) -> None:
    s = t.build(MLP)
    s.expect(s.named(s.oracle.param_grad), ug.param_grad)
    s.expect(s.named(s.oracle.per_sample_grad, "fc2"), ug.per_sample_grad, params="fc2")


_KERAS = """
import keras, numpy as np, unigrad as ug

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="fc")])
x = np.array([[1.0, 2], [3, 4]])
ops = (ug.input_grad, ug.param_grad, ug.per_sample_grad, ug.jacobian)
prepared = {op: ug.prepare(op, model) for op in ops}
for kernel in (np.array([[5.0], [6]]), np.array([[7.0], [8]])):
    model.set_weights([kernel, np.ones(1)])
    for call in (lambda op: op(model, x), lambda op: prepared[op](x)):
        np.testing.assert_allclose(call(ug.input_grad), [kernel[:, 0]] * 2)
        np.testing.assert_allclose(call(ug.param_grad)["fc.kernel"], [[4], [6]])
        np.testing.assert_allclose(call(ug.per_sample_grad)["fc.kernel"], x[..., None])
        np.testing.assert_allclose(call(ug.jacobian).sum(2), [kernel.T] * 2)
    np.testing.assert_array_equal(model.get_weights()[0], kernel)
"""


@scenario("pitfall", flavours=lambda kit: plainest(kit) if kit.hosts_keras and find_spec("keras") else (), quick=())
def keras_as_a_guest(t: Trial) -> None:
    in_fresh_process(_KERAS, KERAS_BACKEND=t.kit.name)


SOURCES.append(
    lambda kit: (
        Check("pitfall", name, "", kit.flavours[0], prepared, run, quick=not prepared)
        for name, run in kit.extras.items()
        for prepared in (False, True)
    )
)
