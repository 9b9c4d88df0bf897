"""The three architectures in Gluon: hybridized, and with their input sizes left open."""

import unigrad as ug

mx = ug.load("mxnet")
nn = mx.gluon.nn


class Steeper(mx.autograd.Function):
    def forward(self, x):
        return x.copy()

    def backward(self, gradient):
        return 1.01 * gradient


class Residual(nn.HybridBlock):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.first, self.second = fault, nn.HybridSequential(), nn.HybridSequential()
        epsilon = 1e-3 if fault == "epsilon" else 1e-5
        self.first.add(nn.Conv2D(4, 3, padding=1, use_bias=False), nn.BatchNorm(epsilon=epsilon), nn.Activation("relu"))
        self.second.add(nn.Conv2D(4, 3, padding=1, use_bias=False), nn.BatchNorm())
        if fault == "frozen":
            self.second[0].weight.grad_req = "null"

    def hybrid_forward(self, F, x):
        h = self.first(x)
        h = self.second(F.stop_gradient(h) if self.fault == "stop" else h)
        return F.relu(h if self.fault == "residual" else h + x)


def cnn(fault=None):
    net = nn.Sequential() if fault == "rule" else nn.HybridSequential()
    net.add(nn.Conv2D(4, 3, 2, 1, activation="relu"), Residual(fault), nn.MaxPool2D())
    if fault == "rule":
        net.add(nn.Dense(16), nn.Lambda(lambda h: mx.nd.relu(Steeper()(h))))
    else:
        net.add(nn.Dense(16, activation="relu"))
    net.add(nn.Dense(3))
    return ready(net)


class Transformer(nn.HybridBlock):
    def __init__(self, fault):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.position = self.params.get("position", shape=(1, 5, 8))
        self.ln1, self.ln2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.proj = nn.Dense(24, flatten=False), nn.Dense(8, flatten=False)
        self.up, self.gelu, self.down = nn.Dense(24, flatten=False), nn.GELU(), nn.Dense(8, flatten=False)
        shared = None if fault == "untied" else self.embedding.params
        self.decoder = nn.Dense(11, use_bias=False, flatten=False, in_units=8, params=shared)

    def hybrid_forward(self, F, tokens, position):
        x = F.broadcast_add(self.embedding(tokens), position)
        heads = F.split(self.qkv(self.ln1(x)), 3, axis=-1)
        q, k, v = (h.reshape((0, 0, 2, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0)) for h in heads)
        mixed = F.batch_dot(F.softmax(F.batch_dot(q, k, transpose_b=True) / 2), v)
        x = x + self.proj(mixed.reshape((-4, -1, 2, 0, 0)).transpose((0, 2, 1, 3)).reshape((0, 0, -1)))
        return self.decoder(x + self.down(self.gelu(self.up(self.ln2(x)))))


def transformer(fault=None):
    return ready(Transformer(fault))


class Lstm(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.rnn, self.output = mx.gluon.rnn.LSTM(4, num_layers=2), nn.Dense(3)

    def hybrid_forward(self, F, x):
        return self.output(F.SequenceLast(self.rnn(x.transpose((1, 0, 2)))))


def lstm(fault=None):
    return ready(Lstm())


def ready(net):
    net.initialize()
    net.hybridize()
    return net
