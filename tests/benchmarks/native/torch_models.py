"""The benchmark models in PyTorch, made of layers that Opacus supports."""

from itertools import pairwise

import torch
from torch import nn

from ..specs import CLASSES


def mlp(spec):
    layers = [m for a, b in pairwise(spec.sample + spec.widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn(spec):
    *channels, hidden = spec.widths
    layers = []
    for a, b in pairwise([spec.sample[0], *channels]):
        layers += [nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    features = channels[-1] * (spec.sample[1] >> len(channels)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, CLASSES))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        # Spelt out, since the fused kernel has no batching rule and would hold `vmap` back.
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


class Transformer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        length, width = spec.sample
        self.tokens = nn.Embedding(spec.vocabulary, width) if spec.vocabulary else nn.Identity()
        self.positions = nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, spec.heads) for _ in range(spec.blocks)))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        # Opacus needs a row of positions for each sample.
        places = torch.arange(x.shape[1], device=x.device).repeat(x.shape[0], 1)
        return self.head(self.blocks(self.tokens(x) + self.positions(places)).mean(1))


class Mixer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        width, hidden = spec.sample[1], spec.widths[0]
        self.stem, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.value, self.gate = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.mix, self.head = nn.Conv1d(hidden, width, 3, padding=1), nn.Linear(width, CLASSES)

    def rest(self, x):
        normed = self.norm(x)
        gated = self.value(normed) * self.gate(normed).sigmoid()
        return self.head((x + self.mix(gated.mT).mT).tanh().mean(1))

    def forward(self, x):
        return self.rest(self.stem(x))


BUILDERS = {"mlp": mlp, "cnn": cnn, "transformer": Transformer, "mixer": Mixer}
