"""The three architectures in Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx


@jax.custom_vjp
def steeper(x):
    return x


steeper.defvjp(lambda x: (x, None), lambda _, gradient: (1.01 * gradient,))

# Random initialisers take longer to compile than the tests take to run.
ZEROS = {"kernel_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}


class Cnn(nnx.Module):
    def __init__(self, fault=None):
        self.fault = fault
        self.stem = nnx.Conv(3, 4, (3, 3), 2, padding="SAME" if fault == "padding" else 1, **ZEROS)
        self.convs = nnx.List([nnx.Conv(4, 4, (3, 3), use_bias=False, **ZEROS) for _ in range(2)])
        self.norms = nnx.List([nnx.BatchNorm(4, rngs=nnx.Rngs(0)) for _ in range(2)])
        self.norms[0].epsilon = 1e-3 if fault == "epsilon" else 1e-5
        self.linear1, self.linear2 = nnx.Linear(16, 16, **ZEROS), nnx.Linear(16, 3, **ZEROS)

    def __call__(self, x):
        x = nnx.relu(self.stem(x))
        h = nnx.relu(self.norms[0](self.convs[0](x)))
        h = self.norms[1](self.convs[1](jax.lax.stop_gradient(h) if self.fault == "stop" else h))
        x = nnx.max_pool(nnx.relu(h if self.fault == "residual" else h + x), (2, 2), (2, 2))
        h = self.linear1(x.reshape(len(x), -1))
        return self.linear2(nnx.relu(steeper(h) if self.fault == "rule" else h))


class Transformer(nnx.Module):
    def __init__(self, fault=None):
        self.fault, rngs = fault, nnx.Rngs(0)
        self.embed = nnx.Embed(11, 8, embedding_init=nnx.initializers.zeros, rngs=rngs)
        self.pos = nnx.Param(jnp.zeros((5, 8)))
        self.ln1, self.ln2 = nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs), nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(2, 8, decode=False, **ZEROS)
        self.up, self.down = nnx.Linear(8, 24, **ZEROS), nnx.Linear(24, 8, **ZEROS)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.pos
        x = x + self.attn(self.ln1(x))
        return self.embed.attend(x + self.down(nnx.gelu(self.up(self.ln2(x)), approximate=self.fault == "gelu")))


class Lstm(nnx.Module):
    def __init__(self, fault=None):
        zeros = {"recurrent_kernel_init": nnx.initializers.zeros, **ZEROS}
        self.first = nnx.RNN(nnx.LSTMCell(3, 4, **zeros))
        self.second = nnx.RNN(nnx.OptimizedLSTMCell(4, 4, **zeros))
        self.head = nnx.Linear(4, 3, **ZEROS)

    def __call__(self, x):
        return self.head(self.second(self.first(x))[:, -1])


cnn, transformer, lstm = Cnn, Transformer, Lstm
