"""The three architectures in Keras."""

import keras
import tensorflow as tf
from keras import layers, ops


@tf.custom_gradient
def steeper(x):
    return tf.identity(x), lambda gradient: 1.01 * gradient


def cnn(fault=None):
    image = keras.Input((8, 8, 3))
    if fault == "padding":
        x = layers.Conv2D(4, 3, 2, "same", activation="relu", name="stem")(image)
    else:
        x = layers.Conv2D(4, 3, 2, activation="relu", name="stem")(layers.ZeroPadding2D(1)(image))
    h = layers.Conv2D(4, 3, padding="same", use_bias=False)(x)
    h = layers.ReLU()(layers.BatchNormalization(epsilon=1e-3 if fault == "epsilon" else 1e-5)(h))
    if fault == "stop":
        h = layers.Lambda(lambda h: ops.stop_gradient(h))(h)
    h = layers.Conv2D(4, 3, padding="same", use_bias=False, trainable=fault != "frozen")(h)
    h = layers.BatchNormalization(epsilon=1e-5)(h)
    x = layers.MaxPooling2D()(layers.ReLU()(h if fault == "residual" else layers.Add()([h, x])))
    x = layers.Dense(16, activation=(lambda h: ops.relu(steeper(h))) if fault == "rule" else "relu")(
        layers.Flatten()(x)
    )
    return keras.Model(image, layers.Dense(3)(x))


class Transformer(keras.Model):
    def __init__(self, fault=None):
        super().__init__()
        self.tokens = layers.Embedding(11, 8)
        self.positions = self.add_weight(shape=(5, 8), name="positions")
        self.before, self.after = layers.LayerNormalization(epsilon=1e-5), layers.LayerNormalization(epsilon=1e-5)
        self.mha = layers.MultiHeadAttention(2, 4)
        gelu = (lambda x: ops.gelu(x, approximate=True)) if fault == "gelu" else "gelu"
        self.mlp = keras.Sequential([layers.Dense(24, activation=gelu), layers.Dense(8)])

    def call(self, tokens):
        x = self.tokens(tokens) + self.positions
        h = self.before(x)
        x = x + self.mha(h, h)
        return ops.matmul(x + self.mlp(self.after(x)), ops.transpose(self.tokens.embeddings))


def lstm(fault=None):
    return keras.Sequential([layers.LSTM(4, return_sequences=True), layers.LSTM(4), layers.Dense(3)])


transformer = Transformer
