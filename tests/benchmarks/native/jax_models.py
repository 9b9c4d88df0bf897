"""The benchmark models in Flax NNX. Images are channels-last."""

from itertools import pairwise

import jax
from flax import nnx

from ..specs import CLASSES


def mlp(spec, rngs):
    pairs = pairwise(spec.sample + spec.widths)
    return nnx.Sequential(*[m for a, b in pairs for m in (nnx.Linear(a, b, rngs=rngs), jax.nn.relu)][:-1])


class CNN(nnx.Module):
    def __init__(self, spec, rngs):
        *channels, hidden = spec.widths
        pairs = pairwise([spec.sample[0], *channels])
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), rngs=rngs) for a, b in pairs])
        self.hidden = nnx.Linear(channels[-1] * (spec.sample[1] >> len(channels)) ** 2, hidden, rngs=rngs)
        self.head = nnx.Linear(hidden, CLASSES, rngs=rngs)

    def __call__(self, x):
        for conv in self.convs:
            x = nnx.max_pool(jax.nn.relu(conv(x)), (2, 2), (2, 2))
        return self.head(jax.nn.relu(self.hidden(x.reshape(len(x), -1))))


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(jax.nn.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, spec, rngs):
        length, width = spec.sample
        self.tokens = nnx.Embed(spec.vocabulary, width, rngs=rngs) if spec.vocabulary else None
        self.positions = nnx.Embed(length, width, rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, spec.heads, rngs) for _ in range(spec.blocks)))
        self.head = nnx.Linear(width, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = x if self.tokens is None else self.tokens(x)
        return self.head(self.blocks(x + self.positions(jax.numpy.arange(x.shape[1]))).mean(1))


class Mixer(nnx.Module):
    def __init__(self, spec, rngs):
        width, hidden = spec.sample[1], spec.widths[0]
        self.stem, self.norm = nnx.Linear(width, width, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)
        self.value, self.gate = nnx.Linear(width, hidden, rngs=rngs), nnx.Linear(width, hidden, rngs=rngs)
        self.mix, self.head = nnx.Conv(hidden, width, 3, rngs=rngs), nnx.Linear(width, CLASSES, rngs=rngs)

    def rest(self, x):
        normed = self.norm(x)
        gated = self.value(normed) * jax.nn.sigmoid(self.gate(normed))
        return self.head(jax.nn.tanh(x + self.mix(gated)).mean(1))

    def __call__(self, x):
        return self.rest(self.stem(x))


BUILDERS = {"mlp": mlp, "cnn": CNN, "transformer": Transformer, "mixer": Mixer}
