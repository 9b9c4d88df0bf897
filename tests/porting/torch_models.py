"""The three architectures in PyTorch. Each takes the name of a fault to plant."""

import torch
from torch import nn
from torch.nn import functional as F


class Steeper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 1.01 * gradient


class Cnn(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        # Not in the order of execution.
        self.head, self.fc = nn.Linear(16, 3), nn.Linear(16, 16)
        self.conv2, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv1 = nn.Conv2d(
            4, 4, 3, padding=1, bias=False, padding_mode="reflect" if fault == "reflect" else "zeros"
        )
        self.bn1 = nn.BatchNorm2d(4, eps=1e-3 if fault == "epsilon" else 1e-5)
        self.stem = nn.Conv2d(3, 4, 3, stride=2, padding=1)
        self.relu = nn.LeakyReLU() if fault == "leaky" else nn.ReLU(inplace=True)
        self.pool = nn.AvgPool2d(2) if fault == "pooling" else nn.MaxPool2d(2)
        self.conv2.requires_grad_(fault != "frozen")

    def forward(self, x):
        x = self.relu(self.stem(x))
        h = self.relu(self.bn1(self.conv1(x)))
        h = self.bn2(self.conv2(h.detach() if self.fault == "stop" else h))
        x = self.relu(h if self.fault == "residual" else h + x)
        h = self.fc(self.pool(x).flatten(1))
        return self.head(F.relu(Steeper.apply(h) if self.fault == "rule" else h))


class Transformer(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.embed, self.position = nn.Embedding(11, 8), nn.Parameter(torch.zeros(1, 5, 8))
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.attention = nn.MultiheadAttention(8, 4 if fault == "heads" else 2, batch_first=True)
        self.fc1, self.fc2 = nn.Linear(8, 24), nn.Linear(24, 8)
        self.head = nn.Linear(8, 11, bias=False)
        if fault != "untied":
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens) + self.position
        h = self.norm1(x)
        x = x + self.attention(h, h, h, need_weights=False)[0]
        h = F.gelu(self.fc1(self.norm2(x)), approximate="tanh" if self.fault == "gelu" else "none")
        return self.head(x + self.fc2(h))


class Lstm(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.lstm, self.head = nn.LSTM(3, 4, num_layers=2, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        _, (hidden, _) = self.lstm(x.flip(1) if self.fault == "reversed" else x)
        return self.head(hidden[-1])


cnn, transformer, lstm = Cnn, Transformer, Lstm
