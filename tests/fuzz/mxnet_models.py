"""Blocks of Gluon, and the gradient of `mx.autograd`."""

import unigrad as ug
from tests.fuzz.framework import CLASSES, TOKENS, Blocks, Framework, Trait, forward

mx = ug.load("mxnet")
gluon, nn = mx.gluon, mx.gluon.nn

BLOCKS = Blocks()
block = BLOCKS.add
BOTH = (False, True)


class Hybrid(nn.HybridBlock):
    def __init__(self, function, **parts):
        """A part that is a tuple is the shape of a weight, which `function` gets as a keyword."""
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, self.params.get(name, shape=part) if isinstance(part, tuple) else part)

    def hybrid_forward(self, F, h, ids, **weights):
        return self.function(F, self, h, ids, **weights)


class Imperative(nn.Block):
    """For code that reads values, and so stays outside a hybridized graph."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, h, ids):
        return self.function(self, h, ids)


def linear(d, activation=None, **options):
    return nn.Dense(d, activation, flatten=False, in_units=d, **options)


def after_dense(d, function):
    return Hybrid(lambda F, m, h, ids: function(F, m.fc(h)), fc=linear(d))


def over_channels(layer):
    return Hybrid(lambda F, m, h, ids: m.layer(h.swapaxes(1, 2)).swapaxes(1, 2), layer=layer)


def present(F, h, ids):
    """Ones where there is a token, `(B, steps)`, in the dtype of `h`."""
    return F.where(ids, F.ones_like(F.sum(h, axis=2)), F.zeros_like(F.sum(h, axis=2)))


@block(activation=("tanh", "relu", "sigmoid", "softsign"), use_bias=BOTH)
def dense(d, **options):
    return Hybrid(lambda F, m, h, ids: m.fc(h), fc=linear(d, **options))


@block(kind=("leaky", "elu", "selu", "gelu"))
def leaky_relu(d, kind, twin):
    # `LeakyReLU` computes in float32, and SELU's gradient is wrong below zero.
    def elu(F, z):
        return F.expm1(-F.relu(-z))

    plain = {
        "leaky": lambda F, z: F.relu(z) - 0.25 * F.relu(-z),
        "elu": lambda F, z: F.relu(z) + 0.25 * elu(F, z),
        "selu": lambda F, z: 1.0507009873554805 * (F.relu(z) + 1.6732632423543772 * elu(F, z)),
        "gelu": lambda F, z: z * (1 + F.erf(z * 0.5**0.5)) / 2,
    }
    return after_dense(d, plain[kind] if twin else lambda F, z: F.LeakyReLU(z, act_type=kind))


PRODUCTS = {
    "dot": lambda F, h, w: F.dot(h, w),
    "transposed": lambda F, h, w: F.dot(h, F.transpose(w)),
    "gemm": lambda F, h, w: F.linalg.gemm2(h.reshape((-3, 0)), w, transpose_b=True, alpha=0.5).reshape_like(h),
    "halves": lambda F, h, w: F.concat(*[F.dot(h, half) for half in F.split(w, 2, axis=1)], dim=2),
    "square": lambda F, h, w: F.dot(h, F.dot(w, w)),
}


@block(form=tuple(PRODUCTS))
def product(d, form):
    return Hybrid(lambda F, m, h, ids, w: F.tanh(PRODUCTS[form](F, h, w)), w=(d, d))


@block(kernel=(1, 3), dilation=(1, 2), groups=(1, 2))
def conv1d(d, kernel, dilation, groups):
    return over_channels(nn.Conv1D(d, kernel, 1, kernel // 2 * dilation, dilation, groups, in_channels=d))


@block(pool=("max", "avg"), groups=(1, 2))
def conv2d(d, pool, groups):
    def function(F, m, h, ids):
        image = m.conv(h.reshape((0, 0, 2, -1)).swapaxes(1, 2))
        return F.Pooling(image, (3, 3), pool, pad=(1, 1)).swapaxes(1, 2).reshape((0, 0, -1))

    return Hybrid(function, conv=nn.Conv2D(2, 3, padding=1, groups=groups, in_channels=2))


@block()
def transposed_conv(d, twin):
    def function(F, m, h, ids, w):
        options = {"kernel": (3,), "pad": (1,), "num_filter": d, "no_bias": True}
        if twin:  # The kernel's native gradient can fail.
            return F.Convolution(h.swapaxes(1, 2), F.flip(w.swapaxes(0, 1), 2), **options).swapaxes(1, 2)
        return F.Deconvolution(h.swapaxes(1, 2), w, **options).swapaxes(1, 2)

    return Hybrid(function, w=(d, d, 3))


@block(kind=("layer", "group", "instance", "unit"))
def norm(d, kind, twin):
    def function(F, m, h, ids, gamma, beta):
        if kind == "layer":
            return F.LayerNorm(h, gamma, beta)
        flat = h.reshape((0, 1, -1))
        if twin:  # These operators have no float64 kernels, or compute in float32.
            centred = F.broadcast_sub(flat, flat.mean(axis=2, keepdims=True))
            normed = F.broadcast_div(centred, F.sqrt(F.square(centred).mean(axis=2, keepdims=True) + 2**-10))
            return F.broadcast_add(F.broadcast_mul(normed, gamma), beta).reshape_like(h)
        return (F.GroupNorm if kind == "group" else F.InstanceNorm)(flat, gamma, beta, eps=2**-10).reshape_like(h)

    if kind == "unit":
        return after_dense(d, lambda F, z: F.L2Normalization(z))
    shape = (d,) if kind == "layer" else (1,)
    return Hybrid(function, gamma=shape, beta=shape)


@block(Trait.BATCH_STATISTICS)
def batch_norm(d):
    return Hybrid(lambda F, m, h, ids: h + m.norm(h), norm=nn.BatchNorm(axis=2, in_channels=d))


@block(Trait.DROPOUT)
def dropout(d, twin):
    return after_dense(d, lambda F, z: z if twin else F.Dropout(z))  # A twin always runs in training mode.


@block(lookup=("Embedding", "take"), masked=BOTH, tied=BOTH)
def embedding(d, lookup, masked, tied):
    def function(F, m, h, ids, table):
        h = h + (F.take(table, ids) if lookup == "take" else F.Embedding(ids, table, TOKENS, d, dtype=m.table.dtype))
        h = F.broadcast_mul(h, present(F, h, ids).expand_dims(2)) if masked else h
        return F.dot(F.tanh(F.dot(h, table, transpose_b=True)), table) if tied else h

    return Hybrid(function, table=(TOKENS, d))


@block(kind=("RNN", "GRU", "LSTM"), bidirectional=BOTH, num_layers=(1, 2))
def recurrent(d, kind, bidirectional, num_layers):
    options = {"activation": "tanh"} if kind == "RNN" else {}
    hidden = d // (1 + bidirectional)
    rnn = getattr(gluon.rnn, kind)(
        hidden, num_layers, layout="NTC", bidirectional=bidirectional, input_size=d, **options
    )
    return Imperative(lambda m, h, ids: m.rnn(h), rnn=rnn)


@block(kind=("RNNCell", "GRUCell", "LSTMCell"), bidirectional=BOTH)
def masked_cell(d, kind, bidirectional):
    def function(m, h, ids):
        lengths, state = present(mx.nd, h, ids).sum(axis=1), m.cell.begin_state(batch_size=len(h), dtype=h.dtype)
        return m.cell.unroll(h.shape[1], h, state, merge_outputs=True, valid_length=lengths)[0]

    cells = [getattr(gluon.rnn, kind)(d // (1 + bidirectional), input_size=d) for _ in range(1 + bidirectional)]
    return Imperative(function, cell=gluon.rnn.BidirectionalCell(*cells) if bidirectional else cells[0])


@block(masked=BOTH)
def attention(d, masked):
    def function(F, m, h, ids):
        scores = F.batch_dot(m.query(h), m.key(h), transpose_b=True) / d
        if masked:
            scores = F.where(present(F, h, ids).expand_dims(1).broadcast_like(scores), scores, 0 * scores - 1e9)
        return F.batch_dot(F.softmax(scores), m.value(h))

    return Hybrid(function, query=linear(d), key=linear(d), value=linear(d))


@block(how=("twice", "shared"))
def tied(d, how):
    first = linear(d, "tanh")
    parts = {"second": linear(d, params=first.params)} if how == "shared" else {}
    return Hybrid(lambda F, m, h, ids: (m.second if parts else m.first)(m.first(h)), first=first, **parts)


@block()
def forward_hook(d):
    def function(m, h, ids):
        return m.fc(h) * mx.nd.tanh(seen.pop())

    fc, seen = linear(d), []
    fc.register_forward_hook(lambda layer, inputs, output: seen.append(output))
    return Imperative(function, fc=fc)


class Sine(mx.autograd.Function):
    def __init__(self, sign):
        super().__init__()
        self.sign = sign

    def forward(self, x):
        self.save_for_backward(x)
        return x.sin()

    def backward(self, g):
        return self.sign * g * self.saved_tensors[0].cos()


@block(Trait.LOOPS | Trait.FIRST_ORDER)
def custom_function(d, sign=1):
    return Imperative(lambda m, h, ids: Sine(sign)(m.fc(h)), fc=linear(d))


@block(Trait.LOOPS | Trait.FIRST_ORDER | Trait.SURROGATE)
def reversal(d):
    return custom_function(d, -1)


@block(Trait.SURROGATE)
def stop_gradient(d):
    return after_dense(d, lambda F, z: z + F.BlockGrad(F.tanh(z) - z))


@block(Trait.WRITES | Trait.LOOPS, how=("set_data", "slice"))
def clamped_weight(d, how):
    def function(m, h, ids):
        with mx.autograd.pause():
            weight = m.fc.weight.data()
            if weight.abs().max() > 0.11:  # MXNet refuses a second write to a recorded weight.
                if how == "set_data":
                    m.fc.weight.set_data(weight.clip(-0.1, 0.1))
                else:
                    weight[:] = weight.clip(-0.1, 0.1)
        return m.fc(h)

    return Imperative(function, fc=linear(d))


@block(Trait.LOOPS, on=("value", "padding"))
def branch(d, on):
    def function(m, h, ids):
        taken = h[0, 0, d - 1] > h[0, 0, d - 2] if on == "value" else ids.min() == 0
        return m.left(h).tanh() if taken else m.right(h).sin()

    return Imperative(function, left=linear(d), right=linear(d))


@block(Trait.LOOPS, how=("asnumpy", "asscalar"))
def through_python(d, how):
    def function(m, h, ids):
        if how == "asscalar":
            return m.fc(h) / float(ids.sum(axis=1).max().asscalar())
        return m.fc(h) / mx.nd.array(ids.asnumpy().sum(1), dtype=h.dtype).reshape((-1, 1, 1))

    return Imperative(function, fc=linear(d))


MIXERS = {
    "softmax": lambda F, h: F.softmax(h, axis=1),
    "log_softmax": lambda F, h: F.log_softmax(h),
    "log": lambda F, h: F.log(1 + h * h),
    "norm": lambda F, h: F.broadcast_mul(h, F.norm(h, axis=2, keepdims=True)),
    "min": lambda F, h: F.broadcast_mul(h, F.min(h, axis=2, keepdims=True)),
    "maximum": lambda F, h: F.broadcast_maximum(h, F.flip(h, 2) / 2),
    "pick": lambda F, h: F.broadcast_mul(h, F.pick(h, F.argmax(h, axis=2), keepdims=True)),
    "prod": lambda F, h: F.broadcast_add(h, F.prod(F.tanh(h), axis=1, keepdims=True)),
    "softrelu": lambda F, h: F.Activation(h, "softrelu"),
    "power": lambda F, h: F.rsqrt(1 + h**2) + F.arctan(h),
    "tile": lambda F, h: h * F.slice_like(F.tile(F.repeat(h, 2, axis=2), (1, 2, 1)), h),
    "sequence": lambda F, h: F.SequenceReverse(h.swapaxes(0, 1)).swapaxes(0, 1) * h,
    "flip": lambda F, h: h * F.flip(h, 2),
    "clip": lambda F, h: h + F.clip(h, -0.5, 0.5),
}


@block(how=tuple(MIXERS))
def mixer(d, how):
    return after_dense(d, MIXERS[how])


@block(Trait.FIRST_ORDER, how=("sort", "cumsum"))
def first_order_mixer(d, how, twin):
    if how == "cumsum":
        return after_dense(d, lambda F, z: F.cumsum(z, axis=1))
    # Without an axis, the native backward pass raises.
    return after_dense(d, lambda F, z: F.sort(z, axis=2) if twin else F.sort(z))


@block()
def tied_maxima(d, twin):
    """Repeated tokens tie, and natively each of the tied maxima gets the whole gradient."""

    def function(F, m, h, ids, table):
        rows = F.take(table, ids)
        largest = F.max(rows, axis=1, keepdims=True)
        if twin:
            chosen = F.BlockGrad(F.broadcast_equal(rows, largest))
            largest = (rows * chosen).sum(axis=1, keepdims=True) / chosen.sum(axis=1, keepdims=True)
        return F.broadcast_mul(h, largest)

    return Hybrid(function, table=(TOKENS, d))


class Model(nn.Block):
    def __init__(self, case):
        super().__init__()
        self.case, self.blocks, self.head = case, nn.Sequential(), nn.Dense(CLASSES, in_units=case.width)
        self.blocks.add(*case.layers())
        self.entry = Hybrid(lambda F, m, h, ids: -h)

    def tower(self, h, ids):
        for layer in self.blocks:
            h = h + layer(h, ids) if self.case.residual else layer(h, ids)
        return self.head(h.mean(axis=1))

    def forward(self, x, ids):
        return forward(self.case, self.tower, self.entry(x, ids), ids, lambda arrays: mx.nd.concat(*arrays, dim=0))


def averaged(loss):
    return lambda output, targets: loss(output, targets).mean()


class Native(Framework):
    blocks = BLOCKS
    losses = {  # noqa: RUF012
        "labels": averaged(gluon.loss.SoftmaxCrossEntropyLoss()),
        "soft_labels": averaged(gluon.loss.SoftmaxCrossEntropyLoss(sparse_label=False)),
        "binary": averaged(gluon.loss.SigmoidBinaryCrossEntropyLoss()),
        "mse": averaged(gluon.loss.L2Loss(weight=2)),
    }
    compilers = (False, False, "hybridize", "static_alloc")

    def build(self, case, dtype):
        model = Model(case)
        model.cast(dtype)
        model.initialize(mx.init.Zero())
        if case.twin and not case.training:
            # Several backward passes are right only in training mode, so the twin stays in it.
            model.apply(lambda layer: isinstance(layer, nn.BatchNorm) and layer._kwargs.update(use_global_stats=True))
        if case.compiled and not case.twin:
            model.hybridize(static_alloc=case.compiled == "static_alloc")
        return model

    def variables(self, model):
        every = list(model.collect_params().values())
        return [p for p in every if p._differentiable], [p for p in every if not p._differentiable]

    def assign(self, variable, value):
        variable.set_data(self.array(value))

    def freeze(self, parameter):
        parameter.grad_req = "null"
        return True

    def flags(self, model):
        every = model.collect_params().values()
        buffers = [p.grad_req == "null" or (p.grad_req, p.grad().asnumpy().tobytes()) for p in every]
        return buffers, mx.autograd.is_recording(), mx.autograd.is_training()

    def array(self, value):
        return mx.nd.array(value, dtype=value.dtype)

    def numpy(self, array):
        return (array.data() if isinstance(array, gluon.Parameter) else array).asnumpy()

    def vjp(self, model, x, ids, training):
        x = self.array(x)
        x.attach_grad()
        with mx.autograd.record():
            output = model(x, self.array(ids))
        buffers = [x.grad, *(parameter.grad() for parameter in self.variables(model)[0])]

        def pull(cotangent):
            for buffer in buffers:
                buffer[:] = 0  # A branch that is not taken keeps its last gradient.
            output.backward(self.array(cotangent), retain_graph=True)
            return [buffer.asnumpy() for buffer in buffers]

        return output.asnumpy(), pull

    def rounded_cotangent(self, case, output, targets):
        if case.loss not in ("labels", "soft_labels"):
            return None
        output = self.array(output)  # oneDNN's `log_softmax` is off by up to 30 roundings.
        output.attach_grad()
        with mx.autograd.record():
            loss = self.losses[case.loss](output, self.array(targets))
        loss.backward()
        return output.grad.asnumpy()
