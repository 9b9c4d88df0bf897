"""Each kind of layer, from torch into another library and back. The layers' own outputs are the judge."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import unigrad as ug
from tests.porting.support import output, randomised


class Sequence(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


IMAGE, SERIES = (2, 4, 5, 6), (2, 3, 4)
TORCH = {
    "square": (lambda: nn.Linear(4, 4), (2, 4)),
    "grouped": (lambda: nn.Conv2d(4, 4, (2, 3), groups=2), IMAGE),
    "depthwise": (lambda: nn.Conv2d(4, 8, 3, groups=4), IMAGE),
    "separable": (lambda: nn.Sequential(nn.Conv2d(4, 8, 3, groups=4, bias=False), nn.Conv2d(8, 3, 1)), IMAGE),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3, 2), IMAGE),
    "grouped transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), IMAGE),
    "group norm": (lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)), IMAGE),
    "rms norm": (lambda: nn.RMSNorm(4, eps=1e-6), (2, 4)),
    "gru": (lambda: Sequence(nn.GRU(4, 4, batch_first=True)), SERIES),
    "rnn": (lambda: Sequence(nn.RNN(4, 4, batch_first=True)), SERIES),
    "lstm": (lambda: Sequence(nn.LSTM(4, 4, batch_first=True)), SERIES),
    "bidirectional": (lambda: Sequence(nn.LSTM(4, 4, batch_first=True, bidirectional=True)), SERIES),
    "flatten": (lambda: nn.Sequential(nn.Conv2d(4, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(36, 2)), IMAGE),
}


def keras_layer(kind):
    import keras
    from keras import layers

    made = {
        "square": lambda: [layers.Dense(4)],
        "grouped": lambda: [layers.Conv2D(4, (2, 3), groups=2)],
        "depthwise": lambda: [layers.DepthwiseConv2D(3, depth_multiplier=2)],
        "separable": lambda: [layers.SeparableConv2D(3, 3, depth_multiplier=2)],
        "transposed": lambda: [layers.Conv2DTranspose(4, 3, 2)],
        "group norm": lambda: [layers.Conv2D(4, 1), layers.GroupNormalization(2, epsilon=1e-5)],
        "rms norm": lambda: [layers.RMSNormalization()],
        "gru": lambda: [layers.GRU(4, return_sequences=True)],
        "rnn": lambda: [layers.SimpleRNN(4, return_sequences=True)],
        "bidirectional": lambda: [layers.Bidirectional(layers.LSTM(4, return_sequences=True))],
        "flatten": lambda: [
            layers.Conv2D(3, 3),
            layers.BatchNormalization(epsilon=1e-5),
            layers.Flatten(),
            layers.Dense(2),
        ],
    }
    return keras.Sequential(made[kind]())


def gluon_layer(kind):
    gluon = ug.load("mxnet").gluon
    layer = {
        "square": lambda: gluon.nn.Dense(4),
        "depthwise": lambda: gluon.nn.Conv2D(8, 3, groups=4),
        "transposed": lambda: gluon.nn.Conv2DTranspose(4, 3, 2),
        "grouped transposed": lambda: gluon.nn.Conv2DTranspose(6, 3, 2, groups=2, in_channels=4),
        "gru": lambda: gluon.rnn.GRU(4, layout="NTC"),
        "bidirectional": lambda: gluon.rnn.LSTM(4, layout="NTC", bidirectional=True),
    }[kind]()
    layer.initialize()
    return layer


def nnx_layer(kind):
    from flax import nnx

    rngs = {"rngs": nnx.Rngs(0)}
    zeros = {"kernel_init": nnx.initializers.zeros, **rngs}
    cell = {"recurrent_kernel_init": nnx.initializers.zeros, **zeros}
    return {
        "square": lambda: nnx.Linear(4, 4, **zeros),
        "depthwise": lambda: nnx.Conv(4, 8, (3, 3), padding="VALID", feature_group_count=4, **zeros),
        "transposed": lambda: nnx.ConvTranspose(4, 4, (3, 3), (2, 2), padding="VALID", **zeros),
        "group norm": lambda: nnx.Sequential(
            nnx.Conv(4, 4, (1, 1), **zeros), nnx.GroupNorm(4, 2, epsilon=1e-5, **rngs)
        ),
        "rnn": lambda: nnx.RNN(nnx.SimpleCell(4, 4, **cell)),
        "bidirectional": lambda: nnx.Bidirectional(*(nnx.RNN(nnx.LSTMCell(4, 4, **cell)) for _ in range(2))),
    }[kind]()


def linen_layer(kind):
    import jax
    from flax import linen

    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            if kind == "flatten":
                x = linen.BatchNorm(use_running_average=True)(linen.Conv(3, (3, 3), padding="VALID")(x))
                return linen.Dense(2)(x.reshape(len(x), -1))
            if kind == "transposed":
                return linen.ConvTranspose(4, (3, 3), (2, 2), padding="VALID", transpose_kernel=True)(x)
            return linen.RNN({"gru": linen.GRUCell, "lstm": linen.OptimizedLSTMCell}[kind](4))(x)

    shapes = jax.eval_shape(
        Net().init, jax.random.key(0), np.zeros((2, 5, 6, 4) if TORCH[kind][1] == IMAGE else SERIES, "f")
    )
    return ug.Functional(Net().apply, jax.tree.map(lambda like: jax.numpy.zeros(like.shape), shapes))


def equinox_layer(kind):
    import equinox as eqx
    import jax

    key = jax.random.key(0)
    if kind == "flatten":
        norm = eqx.nn.BatchNorm(3, "batch", mode="batch")
        parts = [eqx.nn.Conv2d(4, 3, 3, key=key), norm, eqx.nn.Lambda(jax.numpy.ravel), eqx.nn.Linear(36, 2, key=key)]
        pair = eqx.nn.make_with_state(eqx.nn.Sequential)(parts)
        return ug.Functional(lambda pair, x: jax.vmap(lambda one: pair[0](one, pair[1])[0])(x), pair)
    if kind in ("gru", "lstm"):

        def unrolled(cell, x):
            state, steps = jax.numpy.zeros(4) if kind == "gru" else (jax.numpy.zeros(4),) * 2, []
            for step in x:
                state = cell(step, state)
                steps.append(state if kind == "gru" else state[0])
            return jax.numpy.stack(steps)

        cell = (eqx.nn.GRUCell if kind == "gru" else eqx.nn.LSTMCell)(4, 4, key=key)
        return ug.Functional(lambda cell, x: jax.vmap(lambda one: unrolled(cell, one))(x), cell)
    layer = {
        "square": lambda: eqx.nn.Linear(4, 4, key=key),
        "grouped transposed": lambda: eqx.nn.ConvTranspose2d(4, 6, 3, 2, groups=2, key=key),
    }[kind]()
    return ug.Functional(lambda layer, x: jax.vmap(layer)(x), layer)


def cases(make, quick, slow=""):
    marked = [(kind, []) for kind in quick.split(",") if kind] + [(k, [pytest.mark.slow]) for k in slow.split(",") if k]
    return [pytest.param(make, kind, marks=marks, id=f"{make.__name__}-{kind}") for kind, marks in marked]


@pytest.mark.parametrize(
    ("make", "kind"),
    cases(
        keras_layer,
        "square,depthwise,separable,transposed,group norm,rms norm,gru,flatten",
        "grouped,rnn,bidirectional",
    )
    + cases(gluon_layer, "square,depthwise,transposed,grouped transposed,gru,bidirectional")
    + cases(nnx_layer, "square,transposed", "depthwise,group norm,rnn,bidirectional")
    + cases(linen_layer, "", "flatten,transposed,gru,lstm")
    + cases(equinox_layer, "square", "grouped transposed,gru,lstm,flatten"),
)
def test_there_and_back(make, kind):
    build, shape = TORCH[kind]
    source, x = randomised(build()), np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = output(source, x)
    target = ug.copy_weights(source, make(kind), inputs=x)
    last = shape == IMAGE and make in (keras_layer, nnx_layer, linen_layer)
    given = x.transpose(0, 2, 3, 1) if last else x
    got = output(target, given)
    np.testing.assert_allclose(got.transpose(0, 3, 1, 2) if last and got.ndim == 4 else got, expected, atol=2e-5)
    report = ug.compare(source, target, x)
    assert report.ok, str(report)
    assert any(row["parameter_gradient"] is not None for row in report.rows)
    back = ug.copy_weights(target, build(), inputs=given)
    np.testing.assert_allclose(output(back, x), expected, atol=2e-5)


def test_a_port_that_permutes_before_it_flattens():
    class Permute(nn.Module):
        def forward(self, x):
            return x.permute(0, 2, 3, 1)

    source = randomised(nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(108, 2)))
    target = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), Permute(), nn.Flatten(), nn.Linear(108, 2))
    x = torch.randn(2, 2, 8, 8)
    torch.testing.assert_close(ug.copy_weights(source, target)(x), source(x))


def test_pooled_features_side_by_side_are_no_flattened_map():
    import keras

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = nn.Conv2d(2, 3, 3), nn.Linear(6, 2)

        def forward(self, x):
            h = self.conv(x)
            return self.head(torch.cat([h.mean((2, 3)), h.amax((2, 3))], 1))

    image = keras.Input((5, 5, 2))
    h = keras.layers.Conv2D(3, 3)(image)
    pooled = keras.ops.concatenate([keras.ops.mean(h, (1, 2)), keras.ops.max(h, (1, 2))], 1)
    source, x = Net(), np.random.default_rng(0).standard_normal((2, 2, 5, 5), np.float32)
    target = ug.copy_weights(source, keras.Model(image, keras.layers.Dense(2)(pooled)))
    np.testing.assert_allclose(target(x.transpose(0, 2, 3, 1)), output(source, x), atol=1e-5)


def test_a_gru_without_a_hidden_bias_cannot_take_one():
    from flax import nnx

    zeros = nnx.initializers.zeros
    target = nnx.RNN(nnx.GRUCell(4, 4, kernel_init=zeros, recurrent_kernel_init=zeros, rngs=nnx.Rngs(0)))
    source, x = TORCH["gru"][0](), np.ones(SERIES, np.float32)
    with pytest.raises(ValueError, match="only the source's has a hidden bias n"):
        ug.copy_weights(source, target, inputs=x)
    source.rnn.bias_hh_l0.data[8:] = 0
    np.testing.assert_allclose(ug.copy_weights(source, target, inputs=x)(x), output(source, x), atol=1e-5)


def test_within_one_framework_the_copy_is_exact():
    source = randomised(TORCH["bidirectional"][0]().double())
    target = ug.copy_weights(source, randomised(copy.deepcopy(source), 1))
    assert torch.equal(ug.parameters(source).flatten(), ug.parameters(target).flatten())
