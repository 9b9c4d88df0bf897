"""Gluon's layers and MXNet's common operators, each with the shape of one batch."""

from typing import NamedTuple

import numpy as np

import unigrad as ug

mx = ug.load("mxnet")
nn, rnn, losses, contrib = mx.gluon.nn, mx.gluon.rnn, mx.gluon.loss, mx.gluon.contrib


class Case(NamedTuple):
    make: object
    shape: tuple = (3, 4, 5)
    double: bool = True  # Whether the operator computes in float64 when it is given that.
    lacks: str = ""  # The operator that has no second derivative.


class Function(mx.gluon.HybridBlock):
    """`function(F, x, **parameters)`"""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, self.params.get(name, shape=shape))

    def hybrid_forward(self, F, x, **parameters):
        return self.function(F, x, **parameters)


class Unrolled(mx.gluon.HybridBlock):
    def __init__(self, cell, state_shapes):
        super().__init__()
        self.cell, self.state_shapes = cell, state_shapes

    def hybrid_forward(self, F, x):
        steps = F.split(x, num_outputs=3, axis=1, squeeze_axis=True)
        state = [steps[0] * 0.5] * self.state_shapes
        for step in steps:
            y, state = self.cell(step, state)
        return y


def chain(*layers):
    net = nn.HybridSequential()
    net.add(*layers)
    return net


def operator(function, shape=(3, 4, 5), lacks="", double=True, **shapes):
    return Case(lambda: Function(function, **shapes), shape, double, lacks)


def unary(name, inner=lambda F, x: x, lacks="", **options):
    return operator(lambda F, x: getattr(F, name)(inner(F, x), **options), lacks=lacks)


def positive(F, x):
    return x * x + 0.5


def small(F, x):
    return 0.8 * F.tanh(x)


def labels(F, x, count):
    """Whole numbers below `count` that stay as they are when `x` moves a little."""
    return F.floor(F.stop_gradient(F.abs(x)) * 7) % count


def first(F, x):
    return F.squeeze(F.slice_axis(x, axis=-1, begin=0, end=1), axis=-1)


def definite(F, x):
    return F.broadcast_add(F.batch_dot(x, x, transpose_b=True), F.linalg.makediag(F.ones_like(first(F, x))))


def loss(make):
    def function(F, x):
        return make()(x, F.stop_gradient(x > 0.1) * 0.8 + 0.1)

    return operator(function, (3, 5))


def lengths(F, x):
    return labels(F, first(F, first(F, x)), 4) + 1


def sequence(name, **options):
    def function(F, x):
        y = getattr(F, name)(F.swapaxes(x, 0, 1), lengths(F, x), use_sequence_length=True, **options)
        return y if name == "SequenceLast" else F.swapaxes(y, 0, 1)

    return operator(function)


IMAGES, WIDE = (3, 4, 7, 6), (3, 16, 6, 6)  # oneDNN stores 16 channels in blocks.
SPACES = {1: (3, 4, 7), 2: IMAGES, 3: (3, 2, 5, 4, 5)}
POOLINGS = {
    "plain": {},
    "padded": {"pool_size": 3, "strides": 2, "padding": 1},
    "ceil": {"pool_size": 3, "strides": 2, "ceil_mode": True},
}
CONVOLUTIONS = {
    "plain": {},
    "strided": {"strides": 2, "padding": 1, "use_bias": False},
    "grouped": {"groups": 2, "padding": 2, "dilation": 2},
}


def _spatial(kind, *args, **options):
    return lambda: getattr(nn, kind)(*args, **options)


LAYERS = {
    "Dense": Case(lambda: nn.Dense(3)),
    "Dense-rows": Case(lambda: nn.Dense(3, flatten=False, activation="tanh")),
    "Dense-wide": Case(lambda: chain(nn.Conv2D(16, 3), nn.Dense(32, "relu"), nn.Dense(2)), WIDE),
    "CNN": Case(lambda: chain(nn.Conv2D(16, 3, activation="relu"), nn.MaxPool2D(), nn.Flatten(), nn.Dense(3)), WIDE),
    **{
        f"{kind}-{name}": Case(_spatial(kind, 4, 3, in_channels=SPACES[rank][1], **options), SPACES[rank])
        for rank in SPACES
        for kind in (f"Conv{rank}D", f"Conv{rank}DTranspose")
        for name, options in CONVOLUTIONS.items()
        if kind != "Conv3DTranspose"  # MXNet has it for GPUs only.
    },
    "Conv2D-depthwise": Case(lambda: nn.Conv2D(16, 3, groups=16), WIDE),
    "Conv2DTranspose-wide": Case(lambda: nn.Conv2DTranspose(16, 3, strides=2, output_padding=1), WIDE),
    **{
        f"{kind}Pool{rank}D-{name}": Case(_spatial(f"{kind}Pool{rank}D", **options), SPACES[rank])
        for rank in SPACES
        for kind in ("Max", "Avg")
        for name, options in POOLINGS.items()
    },
    **{
        f"Global{kind}Pool{rank}D": Case(_spatial(f"Global{kind}Pool{rank}D"), SPACES[rank])
        for rank in SPACES
        for kind in ("Max", "Avg")
    },
    "AvgPool2D-inside": Case(lambda: nn.AvgPool2D(3, 2, 1, count_include_pad=False), IMAGES),
    "AvgPool2D-padded-ceil": Case(lambda: nn.AvgPool2D(3, 2, 1, ceil_mode=True), IMAGES),
    "MaxPool2D-last": Case(lambda: nn.MaxPool2D(layout="NHWC"), IMAGES),
    "ReflectionPad2D": Case(lambda: nn.ReflectionPad2D(2), IMAGES),
    **{f"BatchNorm-{len(s)}": Case(nn.BatchNorm, s) for s in ((6, 4), (3, 4, 5), IMAGES)},
    "BatchNorm-wide": Case(lambda: chain(nn.Conv2D(16, 3), nn.BatchNorm(), nn.Activation("relu")), WIDE),
    "BatchNorm-last": Case(lambda: nn.BatchNorm(axis=-1), IMAGES),
    "BatchNorm-bare": Case(lambda: nn.BatchNorm(scale=False, center=False), WIDE),
    "BatchNorm-global": Case(lambda: nn.BatchNorm(use_global_stats=True), WIDE),
    "BatchNormReLU": Case(nn.BatchNormReLU, (3, 2, 3, 2), double=False),
    "SyncBatchNorm": Case(lambda: contrib.nn.SyncBatchNorm(num_devices=1), IMAGES, double=False),
    "InstanceNorm": Case(lambda: nn.InstanceNorm(scale=True), IMAGES, double=False),
    "LayerNorm": Case(nn.LayerNorm),
    "LayerNorm-axis": Case(lambda: nn.LayerNorm(axis=1)),
    "GroupNorm": Case(lambda: nn.GroupNorm(2), IMAGES),
    "Embedding": Case(lambda: chain(Function(lambda F, x: labels(F, x, 5)), nn.Embedding(5, 3)), (3, 4)),
    "Embedding-sparse": Case(
        lambda: chain(Function(lambda F, x: labels(F, x, 5)), nn.Embedding(5, 3, sparse_grad=True)), (3, 4)
    ),
    **{
        f"Activation-{name}": Case(lambda name=name: nn.Activation(name))
        for name in ("relu", "sigmoid", "tanh", "softrelu", "softsign")
    },
    "LeakyReLU": Case(lambda: nn.LeakyReLU(0.2)),
    "PReLU": Case(nn.PReLU),
    "PReLU-channels": Case(lambda: nn.PReLU(in_channels=4), IMAGES),
    **{name: Case(getattr(nn, name)) for name in ("ELU", "SELU", "GELU", "Swish", "Flatten")},
    **{
        f"{kind}-{name}": Case(lambda kind=kind, options=options: getattr(rnn, kind)(3, layout="NTC", **options))
        for kind in ("RNN", "LSTM", "GRU")
        for name, options in {"plain": {}, "deep": {"num_layers": 2, "bidirectional": True}}.items()
    },
    "RNN-tanh": Case(lambda: rnn.RNN(3, activation="tanh", layout="NTC", num_layers=3)),
    "RNNCell": Case(lambda: Unrolled(rnn.RNNCell(4), 1), (3, 3, 4)),
    "LSTMCell": Case(lambda: Unrolled(rnn.LSTMCell(4), 2), (3, 3, 4)),
    "GRUCell": Case(lambda: Unrolled(rnn.GRUCell(4), 1), (3, 3, 4)),
    "Conv1DLSTMCell": Case(lambda: Unrolled(contrib.rnn.Conv1DLSTMCell((2, 5), 2, 3, 3, 1), 2), (3, 3, 2, 5)),
    "PixelShuffle2D": Case(lambda: contrib.nn.PixelShuffle2D(2), IMAGES),
    "DeformableConvolution": Case(
        lambda: contrib.cnn.DeformableConvolution(2, 3, in_channels=4), IMAGES, lacks="DeformableConvolution"
    ),
    **{
        name: loss(getattr(losses, name))
        for name in ("L1Loss", "L2Loss", "HuberLoss", "HingeLoss", "SquaredHingeLoss", "LogisticLoss", "SigmoidBCELoss")
    },
    "KLDivLoss": loss(lambda: losses.KLDivLoss(from_logits=False)),
    "SoftmaxCELoss": operator(lambda F, x: losses.SoftmaxCELoss()(x, labels(F, first(F, x), 5)), (3, 5)),
    "CTCLoss": operator(
        lambda F, x: losses.CTCLoss()(x, labels(F, F.slice_axis(first(F, x), axis=1, begin=0, end=2), 3)),
        lacks="CTCLoss",
        double=False,
    ),
}

_ANYWHERE = "abs sin cos tanh sinh cosh arctan arcsinh exp expm1 erf relu sigmoid softsign hard_sigmoid square negative"
_BINARY = ("add", "sub", "mul", "div", "power", "maximum", "minimum", "hypot", "mod")
OPERATORS = {
    **{name: unary(name) for name in [*_ANYWHERE.split(), "degrees", "radians", "softmax", "softmin", "log_softmax"]},
    **{
        n: unary(n, positive) for n in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "cbrt", "rcbrt", "reciprocal")
    },
    **{name: unary(name, small) for name in ("tan", "arcsin", "arccos", "arctanh", "erfinv")},
    **{name: unary(name, positive, lacks=name) for name in ("gamma", "gammaln")},
    "arccosh": unary("arccosh", lambda F, x: x * x + 1.5),
    "clip": unary("clip", a_min=-0.5, a_max=0.7),
    "smooth_l1": unary("smooth_l1", scalar=1.3),
    "softmax-axis": unary("softmax", axis=1, temperature=2),
    "log_softmax-axis": unary("log_softmax", axis=1, temperature=2),
    "SoftmaxActivation": operator(lambda F, x: F.SoftmaxActivation(x, mode="channel"), double=False),
    "scalars": operator(lambda F, x: (2 - x) / 3 + 2 / positive(F, x) + x**3 + F.maximum(x, 0.2) * F.minimum(x, 0.4)),
    **{
        f"broadcast_{name}": operator(
            lambda F, x, w, name=name: getattr(F, f"broadcast_{name}")(positive(F, x), positive(F, w)), w=(1, 4, 1)
        )
        for name in _BINARY
    },
    "elemwise": operator(lambda F, x: F.elemwise_div(F.elemwise_mul(x, F.sin(x)), F.elemwise_sub(x * x + 2, F.cos(x)))),
    "add_n": operator(lambda F, x: F.add_n(x, x * x, x)),
    "where": operator(lambda F, x: F.where(x > 0, x * x, F.sin(x))),
    **{
        f"{name}-{kind}": unary(name, **options)
        for name in ("sum", "mean", "max", "min", "prod")
        for kind, options in {"axis": {"axis": 1}, "exclude": {"axis": 0, "exclude": True, "keepdims": True}}.items()
    },
    "sum-all": operator(lambda F, x: F.broadcast_mul(x, F.reshape(F.sum(x), (1, 1, 1)))),
    "norm": unary("norm", axis=2),
    "norm-1": unary("norm", axis=1, ord=1),
    "norm-all": operator(lambda F, x: F.broadcast_mul(x, F.reshape(F.norm(x), (1, 1, 1)))),
    "nansum": unary("nansum", axis=1, lacks="nansum"),
    "nanprod": unary("nanprod", axis=1, lacks="nanprod"),
    "moments": operator(lambda F, x: F.concat(*F.moments(x, axes=(1,))), lacks="moments"),
    "cumsum": unary("cumsum", axis=1, lacks="cumsum"),
    "sort": unary("sort", axis=1, lacks="sort"),
    "topk": unary("topk", k=2, ret_typ="value", lacks="topk"),
    "transpose": unary("transpose", axes=(0, 2, 1)),
    "reshape": unary("reshape", shape=(0, -3)),
    "slice": unary("slice", begin=(None, 3, 1), end=(None, 0, 5), step=(None, -1, 2)),
    "slice_axis": unary("slice_axis", axis=-1, begin=1, end=None),
    "slice_like": operator(lambda F, x: F.slice_like(x, F.slice_axis(x, axis=1, begin=0, end=2))),
    "split": operator(lambda F, x: (lambda parts: parts[0] * parts[2])(F.split(x, num_outputs=4, axis=1))),
    "concat": operator(lambda F, x: F.concat(x, x * x, x, dim=1)),
    "concat-wide": operator(lambda F, x: F.concat(x, F.sin(x), x, dim=1), WIDE),
    "stack": operator(lambda F, x: F.stack(x, x * x, axis=2)),
    "tile": unary("tile", reps=(1, 2, 3)),
    "repeat": unary("repeat", repeats=2, axis=1),
    "flip": unary("flip", axis=1),
    "diag": unary("diag", axis1=1, axis2=2),
    "broadcast_axis": unary("broadcast_axis", lambda F, x: F.expand_dims(x, 1), axis=1, size=2),
    **{
        f"pad-{mode}": operator(lambda F, x, mode=mode: F.pad(x, mode=mode, pad_width=(0, 0, 0, 0, 1, 2, 2, 1)), IMAGES)
        for mode in ("constant", "edge", "reflect")
    },
    "depth_to_space": operator(lambda F, x: F.depth_to_space(x, 2), IMAGES),
    "space_to_depth": operator(lambda F, x: F.space_to_depth(x, 2), WIDE),
    "take": operator(lambda F, x, w: F.take(w, labels(F, x, 7)), (3, 4), w=(5, 2)),
    "take-wrap": operator(lambda F, x, w: F.take(w, labels(F, x, 9) - 3, mode="wrap"), (3, 4), w=(5, 2)),
    "take-axis": operator(lambda F, x: F.take(x, F.arange(6) % 4, axis=1)),
    "pick": operator(lambda F, x: F.pick(x, labels(F, first(F, x), 5))),
    "gather_nd": operator(lambda F, x, w: F.gather_nd(w, F.transpose(labels(F, x, 3))), (3, 2), w=(3, 3, 2)),
    **{name: sequence(name) for name in ("SequenceMask", "SequenceLast", "SequenceReverse")},
    "dot": operator(lambda F, x, w: F.dot(x, w), w=(5, 2)),
    "dot-transposed": operator(
        lambda F, x, w: F.dot(F.dot(x, w, transpose_b=True), F.transpose(F.transpose(w))), w=(2, 5)
    ),
    "dot-left": operator(lambda F, x, w: F.transpose(F.dot(F.transpose(w), x, transpose_b=True)), (3, 5), w=(5, 2)),
    "dot-vector": operator(lambda F, x, w: F.dot(x, w), (3, 5), w=(5,)),
    "batch_dot": operator(lambda F, x: F.batch_dot(F.batch_dot(x, x, transpose_a=True), x, transpose_b=True)),
    "gemm2": operator(lambda F, x: F.linalg.gemm2(x, F.sin(x), transpose_b=True, alpha=0.5)),
    **{
        name: operator(lambda F, x, name=name: getattr(F.linalg, name)(definite(F, x)), lacks="linalg")
        for name in ("potrf", "inverse")
    },
    **{f"L2Normalization-{mode}": unary("L2Normalization", mode=mode) for mode in ("instance", "channel", "spatial")},
    "LRN": operator(lambda F, x: F.LRN(x, nsize=3, alpha=0.5), IMAGES, double=False),
    "LRN-wide": operator(lambda F, x: F.LRN(x, nsize=5, alpha=0.5), WIDE, double=False),
    "sum-pooling": operator(lambda F, x: F.Pooling(x, kernel=(2, 2), pool_type="sum"), IMAGES),
    "lp-pooling": operator(lambda F, x: F.Pooling(x, kernel=(2, 2), pool_type="lp", p_value=2), IMAGES, "Pooling"),
    "UpSampling": operator(lambda F, x: F.UpSampling(x, scale=2, sample_type="nearest"), IMAGES),
    "BilinearResize2D": operator(lambda F, x: F.contrib.BilinearResize2D(x, height=9, width=4), IMAGES, "Bilinear"),
    "BilinearResize2D-same": operator(
        lambda F, x: F.contrib.BilinearResize2D(x, height=7, width=6), IMAGES, "Bilinear"
    ),
    "AdaptiveAvgPooling2D": operator(lambda F, x: F.contrib.AdaptiveAvgPooling2D(x, output_size=3), WIDE, "Adaptive"),
    "BilinearSampler": operator(
        lambda F, x: F.BilinearSampler(x, small(F, F.slice_axis(x, axis=1, begin=0, end=2))), IMAGES, "BilinearSampler"
    ),
    "softmax_cross_entropy": operator(lambda F, x: F.softmax_cross_entropy(x, labels(F, first(F, x), 5)), (3, 5)),
    "div_sqrt_dim": operator(lambda F, x: F.contrib.div_sqrt_dim(x)),
}
CASES = LAYERS | OPERATORS
# Their plain calls take float64 and round it to float32, which finite differences cannot bear.
ROUNDED = {"LeakyReLU", "PReLU", "PReLU-channels", "SELU", "GELU", "RNN-plain", "RNN-deep"}


def build(case, hybridized=False, dtype="float32"):
    """The block with the same random weights and statistics each time, and an input."""
    generator = np.random.default_rng(0)
    x = mx.nd.array(generator.normal(size=case.shape))
    block = case.make()
    block.initialize()
    with mx.autograd.train_mode():
        block(x)
    for name, parameter in block.collect_params().items():
        values = generator.normal(size=parameter.shape) / np.sqrt(np.prod(parameter.shape[1:]))
        parameter.set_data(mx.nd.array(values**2 + 0.5 if name.endswith("var") else values))
    block.cast(dtype)
    block.hybridize(hybridized, static_alloc=True, static_shape=True)
    block(x.astype(dtype))  # In inference mode oneDNN rearranges the kernels where they lie.
    return block, x.astype(dtype)
