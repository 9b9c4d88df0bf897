"""Each layer and operator against finite differences of its plain call, and the fast paths against the loop."""

import numpy as np
import pytest

import unigrad as ug

from .cases import CASES, LAYERS, ROUNDED, Function, build, chain, mx

# Those that have a repair, or a rule that no other test reaches. The rest run with the slow tests.
QUICK = {"MaxPool2D-padded", "LRN", "GRU-plain", "BatchNorm-4", "PReLU", "log", "Conv3D-grouped", "GroupNorm"}
every_case = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)


def loss(y):
    """Curved, and different in each column."""
    y = y.reshape((y.shape[0], -1))
    return (y + mx.nd.arange(y.shape[1], dtype=y.dtype).sin().reshape((1, -1))).sin().sum()


def moving(block, x):
    """The arrays to differentiate by: the input, unless it only gives indices, and the weights."""
    weights = dict(ug.parameters(block))
    try:
        ug.input_grad(block, x)
    except ug.DisconnectedError:
        return weights
    return {None: x} | weights


def shifted(block, x, name, step):
    """Moves one array, and returns the input."""
    if name is None:
        return x + mx.nd.array(step, dtype=x.dtype)
    ug.assign(block, {name: ug.parameters(block)[name].asnumpy() + step})
    return x


def difference(case, function, name, direction):
    step, values = 1e-6 if case.double else 2e-3, []
    for sign in (1, -1):
        block, x = build(case, dtype="float64" if case.double else "float32")
        values.append(function(block, shifted(block, x, name, sign * step * direction)).astype("float64"))
    return (values[0] - values[1]) / (2 * step)


def gradient(block, x, name, **options):
    if name is None:
        return ug.input_grad(block, x, loss=loss, **options).asnumpy()
    return ug.param_grad(block, x, loss=loss, params=name, **options)[name].asnumpy()


def assert_near(got, expected, tolerance=2e-4):
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), 1))


def modes(name):
    return (False, True) if name in LAYERS else (False,)


@every_case
def test_each_gradient_alone_matches_finite_differences(name):
    case, generator = CASES[name], np.random.default_rng(1)
    blocks = [build(case), build(case, hybridized=True), *([build(case, dtype="float64")] if case.double else [])]
    case = case._replace(double=case.double and name not in ROUNDED)
    for training in modes(name):

        def plain(block, x, training=training):
            with mx.autograd.pause(train_mode=training):
                return loss(block(x).astype("float64")).asnumpy()

        for array_name, array in moving(*blocks[0]).items():
            direction = generator.normal(size=array.shape) / np.sqrt(array.size)
            expected = difference(case, plain, array_name, direction)
            eager, *others = (gradient(*built, array_name, training=training) for built in blocks)
            assert_near(np.sum(eager * direction), expected, 2e-4 if case.double else 5e-3)
            for other in others:
                assert_near(other, eager)


@every_case
def test_second_order_matches_finite_differences_or_names_the_operator(name):
    case, generator = CASES[name], np.random.default_rng(2)
    block, x = build(case)
    for training in modes(name):
        for array_name, array in moving(block, x).items():
            direction = generator.normal(size=array.shape) / np.sqrt(array.size)
            vector = mx.nd.array(direction)
            asked = {"vector": vector} if array_name is None else {"vector": {array_name: vector}, "params": array_name}
            if case.lacks and array_name is None:
                with pytest.raises(ug.UnsupportedError, match=case.lacks):
                    ug.hvp(block, x, loss=loss, training=training, **asked)
                return

            def first_order(block, x, array_name=array_name, training=training):
                return gradient(block, x, array_name, training=training)

            got = ug.hvp(block, x, loss=loss, training=training, **asked)
            got = got if array_name is None else got[array_name]
            assert_near(
                got.asnumpy(), difference(case, first_order, array_name, direction), 1e-3 if case.double else 2e-2
            )
            assert_near(gradient(block, x, array_name, training=training, create_graph=True), first_order(block, x))


@every_case
def test_vectorised_and_compiled_calls_match_the_loop(name, caplog):
    caplog.set_level("DEBUG", "unigrad")
    case = CASES[name]
    scale = Function(lambda F, x, w: F.broadcast_mul(x, w), w=(1, *case.shape[1:]))
    block, x = build(case._replace(make=lambda: chain(scale, case.make())), hybridized=True)
    rows = [ug.param_grad(block, x[i : i + 1], loss=loss).flatten().asnumpy() for i in range(len(x))]
    for method in ("factored", "vmap"):
        assert_near(ug.per_sample_grad(block, x, loss=loss, method=method).flatten().asnumpy(), np.stack(rows))
    step = ug.prepare(ug.per_sample_grad, block, loss=loss, method="factored")
    step(x + 1)
    assert_near(step(x).flatten().asnumpy(), np.stack(rows))
    for training in modes(name):
        step = ug.prepare(ug.param_grad, block, loss=loss, training=training)
        step(x + 1)
        expected = ug.param_grad(block, x, loss=loss, training=training).flatten().asnumpy()
        assert_near(step(x).flatten().asnumpy(), expected)
    assert not caplog.messages  # Nothing fell back.


@every_case
def test_repeated_backward_passes_match_fresh_ones(name):
    block, x = build(CASES[name], hybridized=True)
    wanted = next(iter(moving(block, x)))
    chosen = {} if wanted is None else {"params": f"0.{wanted}"}

    def three_losses(x):
        y = block(x)
        return mx.nd.concat(loss(y), loss(2 * y), loss(-y), dim=0)

    def rows(result):
        return (result if wanted is None else result[chosen["params"]]).asnumpy()

    model = ug.Functional(lambda _, x: three_losses(x), [block])
    call = ug.input_grad if wanted is None else ug.param_grad
    expected = np.stack([rows(call(model, x, cotangent=row, **chosen)) for row in mx.nd.eye(3)])
    for chunk_size in (1, 3):
        options = {"mode": "reverse", "chunk_size": chunk_size, **chosen}
        assert_near(rows(ug.jacobian(model, x, **options)), expected)
        assert_near(rows(ug.prepare(ug.jacobian, model, **options)(x)), expected)


@every_case
def test_views_of_other_arrays_change_nothing(name):
    block, x = build(CASES[name])
    wanted = moving(block, x)

    def view(array):
        flat = array.reshape((-1,))
        return mx.nd.concat(flat, flat, dim=0)[array.size :].reshape(array.shape)

    cotangent = block(x).sin()
    for training in modes(name):
        on_view = ug.Functional(lambda block, x: block(view(x)), block)
        for call in [ug.input_grad] * (None in wanted) + [ug.param_grad] * bool(set(wanted) - {None}):
            expected = call(block, x, cotangent=cotangent, training=training)
            for got in (
                call(on_view, x, cotangent=view(cotangent), training=training),
                ug.prepare(call, block, cotangent=view(cotangent), training=training)(view(x)),
            ):
                assert_near(got.flatten().asnumpy(), expected.flatten().asnumpy())
