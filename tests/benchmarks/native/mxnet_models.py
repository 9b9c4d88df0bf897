"""The benchmark models in Gluon."""

import unigrad as ug

from ..specs import CLASSES

nn = ug.load("mxnet").gluon.nn


def sequence(layers):
    model = nn.HybridSequential()
    model.add(*layers)
    return model


def dense(units, activation=None):
    return nn.Dense(units, activation, flatten=False)


def mlp(spec):
    *hidden, outputs = spec.widths
    return sequence([*(nn.Dense(width, "relu") for width in hidden), nn.Dense(outputs)])


def cnn(spec):
    *channels, hidden = spec.widths
    layers = [m for count in channels for m in (nn.Conv2D(count, 3, padding=1, activation="relu"), nn.MaxPool2D())]
    return sequence([*layers, nn.Dense(hidden, "relu"), nn.Dense(CLASSES)])


class Block(nn.HybridBlock):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.scale = heads, (width // heads) ** -0.5
        self.norm1, self.norm2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.out = dense(3 * width), dense(width)
        self.up, self.down = dense(4 * width, "relu"), dense(width)

    def hybrid_forward(self, F, x):
        q, k, v = (  # each (batch * heads, length, width / heads)
            part.reshape((0, 0, self.heads, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))
            for part in F.split(self.qkv(self.norm1(x)), 3, axis=2)
        )
        mixed = F.batch_dot(F.softmax(F.batch_dot(q, k, transpose_b=True) * self.scale), v)
        x = x + self.out(mixed.reshape((-4, -1, self.heads, 0, 0)).transpose((0, 2, 1, 3)).reshape((0, 0, -3)))
        return x + self.down(self.up(self.norm2(x)))


class Transformer(nn.HybridBlock):
    def __init__(self, spec):
        super().__init__()
        self.length, width = spec.sample
        self.tokens = nn.Embedding(spec.vocabulary, width) if spec.vocabulary else None
        self.positions = nn.Embedding(self.length, width)
        self.blocks = sequence(Block(width, spec.heads) for _ in range(spec.blocks))
        self.head = nn.Dense(CLASSES)

    def hybrid_forward(self, F, x):
        x = x if self.tokens is None else self.tokens(x)
        x = F.broadcast_add(x, self.positions(F.arange(self.length)).expand_dims(0))
        return self.head(self.blocks(x).mean(axis=1))


class Mixer(nn.HybridBlock):
    def __init__(self, spec):
        super().__init__()
        width, hidden = spec.sample[1], spec.widths[0]
        self.stem, self.norm = dense(width), nn.LayerNorm()
        self.value, self.gate = dense(hidden), dense(hidden, "sigmoid")
        self.mix, self.head = nn.Conv1D(width, 3, padding=1), nn.Dense(CLASSES)

    def rest(self, x):
        normed = self.norm(x)
        gated = self.value(normed) * self.gate(normed)
        return self.head((x + self.mix(gated.transpose((0, 2, 1))).transpose((0, 2, 1))).tanh().mean(axis=1))

    def hybrid_forward(self, F, x):
        return self.rest(self.stem(x))


BUILDERS = {"mlp": mlp, "cnn": cnn, "transformer": Transformer, "mixer": Mixer}
