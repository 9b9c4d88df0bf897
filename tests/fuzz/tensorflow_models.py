"""Blocks of Keras on TensorFlow, and the gradient of a `GradientTape`."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from tests.fuzz.framework import CLASSES, TOKENS, Blocks, Framework, Trait, forward

BLOCKS = Blocks()
block = BLOCKS.add
BOTH = (False, True)


class Layer(layers.Layer):
    def __init__(self, function, **parts):
        """A part that is a tuple is the shape of a weight."""
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, self.add_weight(part, "ones", name=name) if isinstance(part, tuple) else part)
        self.built = True

    def call(self, h, ids, training=False):
        return self.function(self, h, ids)


def applied(layer):
    return Layer(lambda m, h, ids: m.layer(h), layer=layer)


def after_dense(d, function):
    return Layer(lambda m, h, ids: function(m.fc(h)), fc=layers.Dense(d))


def on_image(function, **parts):
    """Each sample as an image of two channels."""

    def flat(m, h, ids):
        return tf.reshape(function(m, tf.reshape(h, (-1, h.shape[1], h.shape[2] // 2, 2))), tf.shape(h))

    return Layer(flat, **parts)


@block(activation=("tanh", "relu", "gelu", "silu", "elu", "selu", "softplus", "softsign", "mish"), use_bias=BOTH)
def dense(d, **options):
    return applied(layers.Dense(d, **options))


PRODUCTS = {
    "matmul": lambda h, w: ops.matmul(h, w),
    "left": lambda h, w: tf.linalg.matrix_transpose(tf.matmul(w, h, transpose_b=True)),
    "einsum": lambda h, w: tf.einsum("btd,ed->bte", h, w),
    "tensordot": lambda h, w: tf.tensordot(h, w, [[2], [1]]),
    "halves": lambda h, w: tf.concat([h @ half for half in tf.split(w, 2, axis=1)], -1),
    "square": lambda h, w: h @ (w @ w),
}


@block(form=tuple(PRODUCTS))
def product(d, form):
    return Layer(lambda m, h, ids: tf.tanh(PRODUCTS[form](h, tf.convert_to_tensor(m.w))), w=(d, d))


@block(kernel_size=(1, 2, 3), dilation_rate=(1, 2), padding=("same", "causal"))
def conv1d(d, **options):
    return applied(layers.Conv1D(d, **options))


@block(kind=("depthwise", "separable", "transposed"))
def other_conv(d, kind):
    if kind == "depthwise":
        return applied(layers.DepthwiseConv1D(3, padding="same"))
    return applied((layers.SeparableConv1D if kind == "separable" else layers.Conv1DTranspose)(d, 3, padding="same"))


@block()
def grouped_conv(d, twin):
    def by_groups(m, h, ids):  # TensorFlow's CPU kernel has no gradient, so Keras hands this layer to XLA.
        m.layer.built or m.layer.build(h.shape)
        pairs = zip(tf.split(h, 2, -1), tf.split(m.layer.kernel, 2, -1), strict=True)
        return tf.concat([tf.nn.conv1d(x, kernel, 1, "SAME") for x, kernel in pairs], -1) + m.layer.bias

    layer = layers.Conv1D(d, 3, padding="same", groups=2)
    return Layer(by_groups, layer=layer) if twin else applied(layer)


@block(pool=("MaxPooling2D", "AveragePooling2D"))
def conv2d(d, pool):
    conv, pool = layers.Conv2D(2, 3, padding="same"), getattr(layers, pool)(2, 1, "same")
    return on_image(lambda m, image: m.pool(m.conv(image)), conv=conv, pool=pool)


@block(Trait.FIRST_ORDER, method=("nearest", "bilinear", "bicubic"))
def resize(d, method, twin):
    def function(m, image):
        rows, columns = image.shape[1:3]
        image = m.conv(image)
        if not twin:
            return tf.image.resize(image, (rows, 2 * columns), method)[:, :, 1::2]
        # The kernel computes in float32, so the twin takes its matrix.
        matrix = tf.image.resize(tf.eye(columns)[..., None], (columns, 2 * columns), method)[:, 1::2, 0]
        return tf.einsum("bhwc,wv->bhvc", image, tf.cast(matrix, image.dtype))

    return on_image(function, conv=layers.Conv2D(2, 1, activation="tanh"))


@block(Trait.FIRST_ORDER)
def colours(d, twin):
    def function(h):
        hsv = tf.sigmoid(h[..., :3])
        if twin:  # `hsv_to_rgb` has no gradient.
            hue, saturation, value = tf.split(hsv, 3, -1)
            ramps = tf.abs(6 * hue - [3, 2, 4]) * [1, -1, -1] + [-1, 2, 2]
            rgb = value * (1 - saturation + saturation * tf.clip_by_value(ramps, 0, 1))
        else:
            rgb = tf.image.hsv_to_rgb(hsv)
        return tf.concat([rgb, h[..., 3:]], -1)

    return after_dense(d, function)


@block(kind=("LayerNormalization", "RMSNormalization", "GroupNormalization", "UnitNormalization"))
def norm(d, kind):
    return applied(getattr(layers, kind)(**{"groups": 1} if kind == "GroupNormalization" else {}))


@block(Trait.BATCH_STATISTICS)
def batch_norm(d):
    return Layer(lambda m, h, ids: h + m.norm(h), norm=layers.BatchNormalization())


@block(Trait.DROPOUT)
def dropout(d):
    return Layer(lambda m, h, ids: m.drop(m.fc(h)), fc=layers.Dense(d), drop=layers.Dropout(0.5))


@block(pooled=BOTH, tied=BOTH)
def embedding(d, pooled, tied):
    def function(m, h, ids):
        embedded = m.embed(ids)
        h = h + (m.pool(embedded)[:, None] if pooled else embedded)  # The pooling reads the embedding's mask.
        table = tf.convert_to_tensor(m.embed.embeddings)
        return tf.tanh(tf.matmul(h, table, transpose_b=True)) @ table if tied else h

    return Layer(function, embed=layers.Embedding(TOKENS, d, mask_zero=True), pool=layers.GlobalAveragePooling1D())


def recurrent_layer(d, kind, direction, **options):
    if direction == "both":
        return layers.Bidirectional(getattr(layers, kind)(d // 2, **options))
    return getattr(layers, kind)(d, go_backwards=direction == "backwards", **options)


RECURRENT = {"kind": ("SimpleRNN", "GRU", "LSTM"), "direction": ("forwards", "backwards", "both", "both")}


@block(masked=BOTH, unroll=(False, False, True), **RECURRENT)
def recurrent(d, masked, **options):
    rnn = recurrent_layer(d, return_sequences=True, **options)
    return Layer(lambda m, h, ids: m.rnn(h, mask=ids != 0 if masked else None), rnn=rnn)


@block(return_sequences=BOTH, **RECURRENT)
def text_model(d, return_sequences, **options):
    rnn = recurrent_layer(d, return_sequences=return_sequences, **options)
    text = keras.Sequential([layers.Embedding(TOKENS, d, mask_zero=True), rnn])
    return Layer(lambda m, h, ids: h * (m.text(ids) if return_sequences else m.text(ids)[:, None]), text=text)


@block(kind=("MultiHeadAttention", "GroupQueryAttention"), masked=BOTH, causal=BOTH)
def attention(d, kind, masked, causal):
    def function(m, h, ids):
        mask = tf.repeat((ids != 0)[:, None], h.shape[1], 1) if masked else None
        # With its scores, the layer does not take the fused path, whose softmax is float32 in every dtype.
        return m.attend(h, h, attention_mask=mask, use_causal_mask=causal, return_attention_scores=m.dtype == "float64")

    sizes = (2, d // 2) if kind == "MultiHeadAttention" else (d // 2, 2, 1)
    return Layer(lambda m, h, ids: tf.nest.flatten(function(m, h, ids))[0], attend=getattr(layers, kind)(*sizes))


@block(kind=("Attention", "AdditiveAttention"))
def scored_attention(d, kind):
    def function(m, h, ids):
        return m.attend([m.fc(h), h], mask=[ids != 0, ids != 0])

    return Layer(function, fc=layers.Dense(d), attend=getattr(layers, kind)(use_scale=True))


@block(how=("twice", "transposed", "penalty"))
def tied(d, how):
    uses = {
        "twice": lambda m, h: m.fc(h),
        "transposed": lambda m, h: tf.matmul(h, m.fc.kernel, transpose_b=True),
        "penalty": lambda m, h: h * ops.mean(ops.square(m.fc.kernel)),
    }
    return Layer(lambda m, h, ids: uses[how](m, m.fc(h)), fc=layers.Dense(d, "tanh"))


@tf.custom_gradient
def sine(x):
    return tf.sin(x), lambda g: g * tf.cos(x)


@tf.custom_gradient
def reversal(x):
    return tf.identity(x), lambda g: -g


@block()
def custom_gradient(d):
    return after_dense(d, sine)


@block(Trait.SURROGATE, how=("reversal", "stop_gradient", "round"))
def surrogate(d, how):
    functions = {
        "reversal": lambda z: tf.tanh(reversal(z)),
        "stop_gradient": lambda z: z + tf.stop_gradient(tf.tanh(z) - z),
        "round": lambda z: tf.grad_pass_through(tf.round)(z),
    }
    return after_dense(d, functions[how])


@block(Trait.WRITES | Trait.LOOPS)
def clamped_weight(d):
    def function(m, h, ids):
        m.w.assign(tf.clip_by_value(m.w, -0.1, 0.1))
        return ops.matmul(h, m.w)

    return Layer(function, w=(d, d))


@block(Trait.WRITES | Trait.LOOPS)
def spectral_norm(d):
    return applied(layers.SpectralNormalization(layers.Dense(d, "tanh")))


@block(Trait.LOOPS, on=("value", "padding", "cond"))
def branch(d, on):
    def function(m, h, ids):
        taken = tf.reduce_any(ids == 0) if on == "padding" else h[0, 0, -1] > h[0, 0, -2]
        left, right = lambda: tf.tanh(ops.matmul(h, m.left)), lambda: tf.sin(ops.matmul(h, m.right))
        if on == "cond":
            return tf.cond(taken, left, right)
        return left() if taken else right()

    return Layer(function, left=(d, d), right=(d, d))


@block(how=("while_loop", "function"))
def control_flow(d, how):
    def function(m, h, ids):
        def step(h):
            return tf.tanh(ops.matmul(h, m.w))

        if how == "while_loop":
            return tf.while_loop(lambda i, h: i < 2, lambda i, h: (i + 1, step(h)), (0, h))[1]
        return traced(h, tf.convert_to_tensor(m.w))

    traced = tf.function(lambda h, w: tf.tanh(h @ w), autograph=False)
    return Layer(function, w=(d, d))


@block(Trait.LOOPS, how=("numpy", "int", "numpy_function", "scan"))
def unvectorised(d, how):
    def function(m, h, ids):
        if how == "scan":
            steps = tf.scan(lambda state, x: tf.tanh(m.fc(state + x)), tf.transpose(m.fc(h), (1, 0, 2)))
            return tf.transpose(steps, (1, 0, 2))
        sums = tf.reduce_sum(ids, 1)
        if how == "int":
            return m.fc(h) / int(tf.reduce_max(sums))
        sums = sums.numpy() if how == "numpy" else tf.numpy_function(np.abs, [sums], sums.dtype)
        return m.fc(h) / tf.cast(tf.ensure_shape(sums, h.shape[:1]), h.dtype)[:, None, None]

    return Layer(function, fc=layers.Dense(d))


@block(how=("recompute_grad", "remat"))
def checkpointed(d, how):
    def function(m, h, ids):
        wrap = tf.recompute_grad if how == "recompute_grad" else keras.remat
        return wrap(lambda h: tf.sin(m.inner(h)))(m.fc(h))

    inner = layers.Dense(d)
    inner.build((d,))
    return Layer(function, fc=layers.Dense(d), inner=inner)


MIXERS = {
    "max": lambda h: h + tf.reduce_max(h, 1, keepdims=True),
    "cumsum": lambda h: tf.cumsum(h, 1),
    "sort": lambda h: tf.sort(h),
    "softmax": lambda h: tf.nn.softmax(h),
    "logsumexp": lambda h: h - tf.reduce_logsumexp(h, -1, keepdims=True),
    "std": lambda h: h * tf.math.reduce_std(h, -1, keepdims=True),
    "pad": lambda h: tf.pad(h, [[0, 0], [0, 0], [1, 0]], "REFLECT")[..., :-1],
    "cumprod": lambda h: tf.math.cumprod(tf.sigmoid(h), 1),
    "prod": lambda h: h + tf.reduce_prod(tf.tanh(h), 1, keepdims=True),
    "gather": lambda h: h * tf.gather(h, tf.argsort(h), batch_dims=2),
    "clip": lambda h: tf.clip_by_norm(tf.clip_by_value(h, -1, 1), 1.0, [2]),
    "leaky_relu": lambda h: tf.nn.leaky_relu(h, 0.25) * tf.nn.relu6(h + 1),
    "solve": lambda h: tf.linalg.solve(tf.matmul(*[tf.tanh(h)] * 2, transpose_b=True) + np.eye(h.shape[1]), h),
    "roll": lambda h: h * tf.roll(h, 1, -1),
}


@block(how=tuple(MIXERS))
def mixer(d, how):
    return after_dense(d, MIXERS[how])


@block(kind=("einsum", "prelu", "distributed", "upsampled", "conv_lstm"))
def other_layer(d, kind):
    if kind == "conv_lstm":
        rnn = layers.ConvLSTM1D(2, 3, padding="same", return_sequences=True)
        return on_image(lambda m, image: m.rnn(image), rnn=rnn)
    if kind == "upsampled":
        parts = {"conv": layers.Conv1D(d, 3, 2, "same"), "up": layers.UpSampling1D()}
        return Layer(lambda m, h, ids: m.conv(m.up(h)), **parts)
    makers = {
        "einsum": lambda: layers.EinsumDense("btd,de->bte", (None, d), bias_axes="e"),
        "prelu": lambda: layers.PReLU(shared_axes=[1]),
        "distributed": lambda: layers.TimeDistributed(layers.Dense(d, "tanh")),
    }
    return applied(makers[kind]())


class Model(keras.Model):
    def __init__(self, case):
        super().__init__()
        self.case, self.blocks, self.head = lambda: case, case.layers(), layers.Dense(CLASSES)
        self.entry = Layer(lambda m, h, ids: -h)
        self.built = True

    def call(self, x, ids, training=False):
        def tower(h, ids):
            for layer in self.blocks:
                h = h + layer(h, ids) if self.case().residual else layer(h, ids)
            return self.head(tf.reduce_mean(h, 1))

        return forward(self.case(), tower, self.entry(x, ids), ids, lambda arrays: tf.concat(arrays, 0))


class Native(Framework):
    blocks = BLOCKS
    losses = {  # noqa: RUF012
        "labels": keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        "soft_labels": keras.losses.CategoricalCrossentropy(from_logits=True),
        "binary": keras.losses.BinaryCrossentropy(from_logits=True),
        "mse": keras.losses.MeanSquaredError(),
    }
    jits = (None, None, None, functools.partial(tf.function, autograph=False))

    def build(self, case, dtype):
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)
        try:
            model = Model(case)
            model(tf.ones((1, *case.sample_shape), dtype), tf.ones((1, case.steps), "int32"))
        finally:
            keras.config.set_dtype_policy(policy)
        model.parameters = lambda parameters=model.trainable_weights: parameters  # Frozen ones still count.
        return model

    def variables(self, model):
        parameters = model.parameters()
        return parameters, [weight for weight in model.weights if not any(weight is own for own in parameters)]

    def assign(self, variable, value):
        variable.assign(value)

    def freeze(self, parameter):
        parameter.trainable = False
        return True

    def flags(self, model):
        return [(weight.trainable, id(weight.value)) for weight in model.weights], len(model.losses)

    def array(self, value):
        return tf.constant(value)

    def numpy(self, array):
        return np.array(array.numpy())

    def vjp(self, model, x, ids, training):
        x = tf.constant(x)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            output = model(x, tf.constant(ids), training=training)

        def pull(cotangent):
            grads = tape.gradient(output, [x, *model.parameters()], tf.constant(cotangent))
            return [None if g is None else tf.convert_to_tensor(g).numpy() for g in grads]

        return output.numpy(), pull
