"""Blocks of Flax NNX, and the gradient of `jax.vjp`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from tests.fuzz.framework import CLASSES, TOKENS, Blocks, Framework, Trait, forward

BLOCKS = Blocks()
block = BLOCKS.add
BOTH = (False, True)
# Without XLA's library fusions, one of which is faulty, and without its slow optimisations.
PLAIN = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_backend_optimization_level": 0}


class Layer(nnx.Module):
    def __init__(self, function, **parts):
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def __call__(self, h, ids):
        return self.function(self, h, ids)


def zeros(key, shape, dtype=None):
    """The weights are assigned afterwards, and a random initialiser would compile for each shape."""
    return jnp.asarray(np.zeros(shape, "float32"))


def make(kind, *args, **options):
    return kind(*args, **options, rngs=nnx.Rngs(0))


def weight(*shape):
    return nnx.Param(zeros(None, shape))


def linear(d, out=None, **options):
    return make(nnx.Linear, d, out or d, kernel_init=zeros, **options)


def applied(layer):
    return Layer(lambda m, h, ids: m.layer(h), layer=layer)


def after_dense(d, function):
    return Layer(lambda m, h, ids: function(m.fc(h)), fc=linear(d))


@block(activation=("tanh", "relu", "gelu", "silu", "elu", "softplus"), use_bias=BOTH)
def dense(d, activation, use_bias):
    return Layer(lambda m, h, ids: getattr(jax.nn, activation)(m.fc(h)), fc=linear(d, use_bias=use_bias))


PRODUCTS = {
    "left": lambda h, w: (w @ h.mT).mT,
    "einsum": lambda h, w: jnp.einsum("btd,ed->bte", h, w),
    "heads": lambda h, w: jnp.einsum("btd,dhk->bthk", h, w.reshape(len(w), 2, -1)).reshape(h.shape),
    "grouped": lambda h, w: jnp.einsum("btgd,gde->btge", h.reshape(*h.shape[:2], 2, -1), w.reshape(2, -1, len(w))).sum(
        2
    ),
    "vmap": lambda h, w: jax.vmap(jnp.dot, (1, None), 1)(h, w.T),
    "halves": lambda h, w: jnp.concatenate([h @ half for half in jnp.split(w, 2, 1)], -1),
    "square": lambda h, w: h @ (w @ w),
}


@block(form=tuple(PRODUCTS))
def product(d, form):
    return Layer(lambda m, h, ids: jnp.tanh(PRODUCTS[form](h, m.w[...])), w=weight(d, d))


@block(kernel_size=(1, 3), kernel_dilation=(1, 2), feature_group_count=(1, 2), padding=("SAME", "CAUSAL"))
def conv1d(d, **options):
    return applied(make(nnx.Conv, d, d, kernel_init=zeros, **options))


@block(pool=("max_pool", "avg_pool"), strides=(1, 2))
def conv2d(d, pool, strides):
    def function(m, h, ids):
        image = h.reshape(*h.shape[:2], -1, 2)
        pooled = getattr(nnx, pool)(m.conv(image), (2, 2), padding="SAME")
        return jax.image.resize(pooled, image.shape, "bilinear").reshape(h.shape)

    return Layer(function, conv=make(nnx.Conv, 2, 2, (3, 3), strides, kernel_init=zeros))


@block()
def transposed_conv(d):
    return applied(make(nnx.ConvTranspose, d, d, 3, kernel_init=zeros))


@block(kind=("LayerNorm", "RMSNorm", "GroupNorm"))
def norm(d, kind):
    options = {"num_groups": 1} if kind == "GroupNorm" else {}
    return applied(make(getattr(nnx, kind), d, use_fast_variance=False, **options))


@block(Trait.BATCH_STATISTICS)
def batch_norm(d):
    return Layer(lambda m, h, ids: h + m.norm(h), norm=make(nnx.BatchNorm, d, use_fast_variance=False))


@block(Trait.DROPOUT)
def dropout(d):
    return Layer(lambda m, h, ids: m.drop(m.fc(h)), fc=linear(d), drop=make(nnx.Dropout, 0.5))


@block(lookup=("module", "index"), masked=BOTH, tied=BOTH)
def embedding(d, lookup, masked, tied):
    def function(m, h, ids):
        table = m.embed.embedding[...]
        h = h + (m.embed(ids) if lookup == "module" else table[ids])
        h = jnp.where(ids[..., None] != 0, h, 0) if masked else h
        return jnp.tanh(m.embed.attend(h)) @ table if tied else h

    embed = make(nnx.Embed, TOKENS, d, embedding_init=zeros)
    embed.dtype = None  # It would round a twin's table to float32.
    return Layer(function, embed=embed)


@block(kind=("SimpleCell", "GRUCell", "OptimizedLSTMCell"), bidirectional=BOTH, masked=BOTH)
def recurrent(d, kind, bidirectional, masked):
    def function(m, h, ids):
        carry = jnp.zeros((len(h), hidden), h.dtype)  # A cell's own would be float32 in every dtype.
        carry = (carry, carry) if "LSTM" in kind else carry
        lengths = (ids != 0).sum(1) if masked else None
        return m.rnn(h, initial_carry=(carry, carry) if bidirectional else carry, seq_lengths=lengths)

    def one_way():
        cell = make(getattr(nnx, kind), d, hidden, dtype=None, kernel_init=zeros, recurrent_kernel_init=zeros)
        return nnx.RNN(cell, rngs=False)

    hidden = d // (1 + bidirectional)
    return Layer(function, rnn=nnx.Bidirectional(one_way(), one_way(), rngs=False) if bidirectional else one_way())


@block(masked=BOTH)
def attention(d, masked, twin):
    def plain(query, key, value, mask, **_):  # JAX's own takes its softmax in float32.
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=mask), value)

    options = {"attention_fn": plain} if twin else {}
    attend = make(nnx.MultiHeadAttention, 2, d, decode=False, kernel_init=zeros, **options)
    return Layer(lambda m, h, ids: m.attend(h, mask=(ids != 0)[:, None, None] if masked else None), attend=attend)


@block(how=("twice", "shared", "transposed", "penalty"))
def tied(d, how):
    first, second = linear(d), linear(d)
    second.kernel = first.kernel
    uses = {
        "twice": lambda m, h: m.first(h),
        "shared": lambda m, h: m.second(h),
        "transposed": lambda m, h: h @ m.first.kernel[...].T,
        "penalty": lambda m, h: h * jnp.mean(m.first.kernel[...] ** 2),
    }
    return Layer(lambda m, h, ids: uses[how](m, jnp.tanh(m.first(h))), first=first, second=second)


@jax.custom_vjp
def affine(h, w):
    return h @ w


affine.defvjp(lambda h, w: (h @ w, (h, w)), lambda saved, g: (g @ saved[1].T, jnp.einsum("btd,bte->de", saved[0], g)))
sine = jax.custom_jvp(lambda x: jnp.sin(x))
sine.defjvps(lambda tangent, output, x: tangent * jnp.cos(x))
reversal = jax.custom_gradient(lambda x: (x, lambda g: -g))


@block(rule=("vjp", "jvp"))
def custom_derivative(d, rule):
    return Layer(
        lambda m, h, ids: jnp.sin(affine(h, m.w[...])) if rule == "vjp" else sine(h @ m.w[...]), w=weight(d, d)
    )


@block(Trait.SURROGATE, how=("reversal", "stop_gradient"))
def surrogate(d, how):
    return after_dense(
        d, lambda z: jnp.tanh(reversal(z)) if how == "reversal" else z + lax.stop_gradient(jnp.tanh(z) - z)
    )


@block(Trait.WRITES)
def clamped_weight(d):
    def function(m, h, ids):
        m.fc.kernel[...] = jnp.clip(m.fc.kernel[...], -0.1, 0.1)
        return m.fc(h)

    return Layer(function, fc=linear(d))


@block(Trait.LOOPS, on=("value", "padding"))
def branch(d, on):
    def function(m, h, ids):
        taken = h[0, 0, -1] > h[0, 0, -2] if on == "value" else (ids == 0).any()
        return jnp.tanh(m.left(h)) if taken else jnp.sin(m.right(h))

    return Layer(function, left=linear(d), right=linear(d))


@block(how=("cond", "fori_loop", "scan", "jit", "checkpoint"))
def control_flow(d, how):
    def step(h, w):
        return jnp.tanh(h @ w)

    functions = {
        "cond": lambda h, w: lax.cond(h[0, 0, -1] > h[0, 0, -2], step, lambda h, w: jnp.sin(h), h, w),
        "fori_loop": lambda h, w: lax.fori_loop(0, 2, lambda i, h: step(h, w), h),
        "scan": lambda h, w: lax.scan(lambda h, w: (step(h, w), None), h, jnp.stack([w, w.T]))[0],
        "jit": jax.jit(step),
        "checkpoint": jax.checkpoint(step),
    }
    return Layer(lambda m, h, ids: functions[how](h, m.w[...]), w=weight(d, d))


@block(transform=("remat", "jit"))
def lifted(d, transform):
    call = getattr(nnx, transform)(lambda fc, h: jnp.sin(fc(h)))
    return Layer(lambda m, h, ids: call(m.fc, h), fc=linear(d))


@block(Trait.LOOPS, how=("numpy", "item"))
def through_python(d, how):
    def function(m, h, ids):
        if how == "item":
            return m.fc(h) / ids.sum(1).max().item()
        return m.fc(h) / np.asarray(ids).sum(1).astype(h.dtype)[:, None, None]

    return Layer(function, fc=linear(d))


MIXERS = {
    "max": lambda h: h + h.max(1, keepdims=True),
    "cumsum": lambda h: h.cumsum(1),
    "sort": lambda h: jnp.sort(h),
    "softmax": lambda h: jax.nn.softmax(h),
    "std": lambda h: h * h.std(-1, keepdims=True),
    "scatter": lambda h: h.at[..., 0].set(jnp.sin(h[..., 1])),
}


@block(how=tuple(MIXERS))
def mixer(d, how):
    return after_dense(d, MIXERS[how])


class Model(nnx.Module):
    def __init__(self, case):
        self.case, self.blocks, self.head = lambda: case, nnx.List(case.layers()), linear(case.width, CLASSES)
        self.entry = Layer(lambda m, h, ids: -h)

    def tower(self, h, ids):
        for layer in self.blocks:
            h = h + layer(h, ids) if self.case().residual else layer(h, ids)
        return self.head(h.mean(1))

    def __call__(self, x, ids):
        return forward(self.case(), self.tower, self.entry(x, ids), ids, jnp.concatenate)


class Native(Framework):
    blocks = BLOCKS
    losses = {}  # noqa: RUF012
    jits = (None, jax.jit, jax.jit)
    seeds_per_shape = 20  # Eager JAX compiles each operator for each shape, which is most of its time.

    def __init__(self, device):
        super().__init__(device)
        if device != "cpu":
            jax.config.update("jax_default_matmul_precision", "highest")  # The tolerance is that of float32.

    def build(self, case, dtype):
        model = Model(case)  # Its layers compute in the dtype of the weights that they are given.
        model.eval()
        if case.twin:
            model.passes = functools.partial(self._pass, model)
            if not case.has(Trait.LOOPS):  # Compiling the whole pass takes less time than compiling each operator.
                model.passes = jax.jit(functools.partial(self._pass, model), compiler_options=PLAIN)
        return model

    def variables(self, model):
        every = {id(node): node for _, node in nnx.iter_graph(model)}.values()
        return tuple([node for node in every if isinstance(node, kind)] for kind in (nnx.Param, nnx.BatchStat))

    def assign(self, variable, value):
        variable.set_value(self.array(value))

    def flags(self, model):
        modules = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
        return [{name: own if isinstance(own, bool) else None for name, own in vars(m).items()} for m in modules]

    def array(self, value):
        with jax.enable_x64(value.dtype == "float64"):
            return jax.device_put(value, jax.devices(self.device)[0])

    def numpy(self, array):
        return np.array(array.get_value() if isinstance(array, nnx.Variable) else array)

    def _pass(self, model, x, ids, values, state, cotangent):
        def function(x, values):
            own = nnx.clone(model)
            own.train() if model.case().training else own.eval()
            parameters, statistics = self.variables(own)
            for variable, value in zip(parameters + statistics, values + state, strict=True):
                variable.set_value(value)
            return own(x, ids)

        output, pullback = jax.vjp(function, x, values)
        return output, pullback(cotangent)

    def second_derivative(self, model, x, ids, training, cotangent, direction):
        """None, as compiling it would take longer than the rest of a case."""

    def vjp(self, model, x, ids, training):
        values = [[variable.get_value() for variable in own] for own in self.variables(model)]

        def run(cotangent):
            with jax.enable_x64(x.dtype == "float64"):
                arrays = model.passes(self.array(x), self.array(ids), *values, self.array(cotangent))
            return [self.numpy(array) for array in jax.tree.leaves(arrays)]

        rows = len(x) * (2 if model.case().pairs else 1)
        return run(np.zeros((rows, CLASSES), x.dtype))[0], lambda cotangent: run(cotangent)[1:]
