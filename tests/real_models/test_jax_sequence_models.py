"""The attention and recurrent layers of Flax NNX and Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from .oracle import CLASSES, Native, check_every_call, normal

pytestmark = pytest.mark.slow  # eager JAX compiles each operation for each new shape
WIDTH = 8


class Jax(Native):
    step = 1e-5  # attention's softmax may run in float32 whatever the dtype
    array = staticmethod(jnp.asarray)

    def __init__(self, model, weights, rebuild):
        self.model, self.weights = model, weights
        self.forward = jax.jit(lambda weights, x: rebuild(weights)(x))
        self.backward = jax.jit(lambda weights, x, cotangent: jax.vjp(self.forward, weights, x)[1](cotangent))

    def pullback(self, inputs, cotangent):
        weights, x = self.backward(self.weights, *inputs, cotangent(np.asarray(self.forward(self.weights, *inputs))))
        return [np.asarray(leaf) for leaf in [x, *jax.tree.leaves(weights)]]

    def in_order(self, grads):
        return jax.tree.leaves(grads.tree())

    def logits64(self, inputs, shifts):
        leaves, structure = jax.tree.flatten(self.weights)
        moved = [np.asarray(leaf) + shift for leaf, shift in zip(leaves, shifts, strict=True)]
        with jax.enable_x64():
            return np.asarray(self.forward(structure.unflatten(moved), *inputs))


class NnxAttention(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, normalize_qk=True, decode=False, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs)

    def __call__(self, x):
        return self.head((x + self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0])))[:, -1])


class NnxRecurrent(nnx.Module):
    def __init__(self, rngs):
        forward, backward = nnx.OptimizedLSTMCell(WIDTH, 5, rngs=rngs), nnx.GRUCell(WIDTH, 5, rngs=rngs)
        self.forward = nnx.RNN(forward, rngs=False)
        self.backward = nnx.RNN(backward, reverse=True, rngs=False)
        self.head = nnx.Linear(5, CLASSES, rngs=rngs)

    def __call__(self, x):
        zeros = jnp.zeros((len(x), 5), x.dtype)
        return self.head((self.forward(x, initial_carry=(zeros, zeros)) + self.backward(x, initial_carry=zeros))[:, -1])


class EquinoxAttention(eqx.Module):
    norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    head: eqx.nn.Linear

    def __init__(self, keys):
        self.norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, use_output_bias=True, key=keys[0])
        self.head = eqx.nn.Linear(WIDTH, CLASSES, key=keys[1])

    def __call__(self, batch):
        def one(x):
            normed = jax.vmap(self.norm)(x)
            return self.head((x + self.attention(normed, normed, normed)).mean(0))

        return jax.vmap(one)(batch)


class EquinoxRecurrent(eqx.Module):
    lstm: eqx.nn.LSTMCell
    gru: eqx.nn.GRUCell

    def __init__(self, keys):
        self.lstm, self.gru = eqx.nn.LSTMCell(WIDTH, 5, key=keys[0]), eqx.nn.GRUCell(5, CLASSES, key=keys[1])

    def __call__(self, batch):
        def advance(state, x):
            lower = self.lstm(x, state[0])
            return (lower, self.gru(lower[0], state[1])), None

        start = (jnp.zeros(5, batch.dtype),) * 2, jnp.zeros(CLASSES, batch.dtype)
        return jax.vmap(lambda x: jax.lax.scan(advance, start, x)[0][1])(batch)


@pytest.mark.parametrize("kind", [NnxAttention, NnxRecurrent])
def test_nnx(kind):
    model = kind(nnx.Rngs(0))
    graph, weights, rest = nnx.split(model, nnx.Param, ...)
    native = Jax(model, weights, lambda weights: nnx.merge(graph, weights, rest, copy=True))
    check_every_call(native, normal(3, 3, WIDTH))


@pytest.mark.parametrize("kind", [EquinoxAttention, EquinoxRecurrent])
def test_equinox(kind):
    model = kind(jax.random.split(jax.random.key(0)))
    weights, rest = eqx.partition(model, eqx.is_inexact_array)
    check_every_call(Jax(model, weights, lambda weights: eqx.combine(weights, rest)), normal(3, 3, WIDTH))
