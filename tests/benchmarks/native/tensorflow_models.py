"""The benchmark models in Keras. Images are channels-last."""

import keras
from keras import layers, ops

from ..specs import CLASSES


def mlp(spec):
    *hidden, outputs = spec.widths
    return keras.Sequential([*(layers.Dense(width, "relu") for width in hidden), layers.Dense(outputs)])


def cnn(spec):
    *channels, hidden = spec.widths
    stack = []
    for count in channels:
        stack += [layers.Conv2D(count, 3, padding="same", activation="relu"), layers.MaxPool2D()]
    return keras.Sequential([*stack, layers.Flatten(), layers.Dense(hidden, "relu"), layers.Dense(CLASSES)])


class Block(keras.Layer):
    def __init__(self, width, heads):
        super().__init__()
        self.norm1, self.norm2 = layers.LayerNormalization(), layers.LayerNormalization()
        self.attention = layers.MultiHeadAttention(heads, width // heads)
        self.up, self.down = layers.Dense(4 * width, "relu"), layers.Dense(width)

    def call(self, x):
        normed = self.norm1(x)
        x = x + self.attention(normed, normed)
        return x + self.down(self.up(self.norm2(x)))


class Transformer(keras.Model):
    def __init__(self, spec):
        super().__init__()
        self.length, width = spec.sample
        self.tokens = layers.Embedding(spec.vocabulary, width) if spec.vocabulary else layers.Identity()
        self.positions = layers.Embedding(self.length, width)
        self.blocks = [Block(width, spec.heads) for _ in range(spec.blocks)]
        self.head = layers.Dense(CLASSES)

    def call(self, x):
        x = self.tokens(x) + self.positions(ops.arange(self.length))
        for block in self.blocks:
            x = block(x)
        return self.head(ops.mean(x, 1))


class Mixer(keras.Model):
    def __init__(self, spec):
        super().__init__()
        width, hidden = spec.sample[1], spec.widths[0]
        self.stem, self.norm = layers.Dense(width), layers.LayerNormalization()
        self.value, self.gate = layers.Dense(hidden), layers.Dense(hidden, "sigmoid")
        self.mix, self.head = layers.Conv1D(width, 3, padding="same"), layers.Dense(CLASSES)

    def rest(self, x):
        normed = self.norm(x)
        return self.head(ops.mean(ops.tanh(x + self.mix(self.value(normed) * self.gate(normed))), 1))

    def call(self, x):
        return self.rest(self.stem(x))


BUILDERS = {"mlp": mlp, "cnn": cnn, "transformer": Transformer, "mixer": Mixer}
