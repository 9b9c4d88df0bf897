"""The shapes of the benchmark models, and their data."""

from dataclasses import dataclass, replace

import numpy as np

CLASSES = 10
MODELS = ("mlp", "cnn", "transformer")
SIZES = ("small", "large")


@dataclass(frozen=True)
class Spec:
    kind: str  # the builder in each file of native/
    batch: int
    sample: tuple[int, ...]  # one floating input; images are channels-first
    widths: tuple[int, ...] = ()
    blocks: int = 0
    heads: int = 4
    vocabulary: int = 0  # 0: the model takes embeddings, and has no token table

    def data(self):
        rng = np.random.default_rng(0)
        labels = rng.integers(CLASSES, size=self.batch)
        if self.vocabulary:
            return rng.integers(self.vocabulary, size=(self.batch, self.sample[0])), labels
        return rng.standard_normal((self.batch, *self.sample), np.float32), labels


# "tiny" is for --check. The mixer is kept for timing every call once: do not tune to it.
SPECS = {
    ("mlp", "tiny"): Spec("mlp", 3, (6,), (8, CLASSES)),
    ("mlp", "small"): Spec("mlp", 64, (64,), (128, 128, CLASSES)),
    ("mlp", "large"): Spec("mlp", 128, (784,), (512, 512, CLASSES)),
    ("cnn", "tiny"): Spec("cnn", 3, (3, 4, 4), (4, 8)),
    ("cnn", "small"): Spec("cnn", 32, (3, 16, 16), (16, 32, 64)),
    ("cnn", "large"): Spec("cnn", 64, (3, 32, 32), (32, 64, 128, 256)),
    ("transformer", "tiny"): Spec("transformer", 3, (5, 8), blocks=1, vocabulary=20),
    ("transformer", "small"): Spec("transformer", 16, (16, 64), blocks=1, vocabulary=1000),
    ("transformer", "large"): Spec("transformer", 32, (32, 256), blocks=2, vocabulary=8000),
    ("mixer", "tiny"): Spec("mixer", 3, (5, 4), (6,), blocks=1),
    ("mixer", "small"): Spec("mixer", 12, (10, 24), (48,), blocks=1),
    ("mixer", "large"): Spec("mixer", 24, (20, 192), (576,), blocks=1),
    ("wide", "tiny"): Spec("mlp", 1, (12,), (8, 2)),
    ("wide", "small"): Spec("mlp", 1, (128,), (64, 4)),
    ("wide", "large"): Spec("mlp", 1, (1024,), (512, 512, 16)),
    ("tall", "tiny"): Spec("mlp", 1, (2,), (8, 12)),
    ("tall", "small"): Spec("mlp", 1, (4,), (64, 128)),
    ("tall", "large"): Spec("mlp", 1, (16,), (512, 512, 1024)),
    ("square", "tiny"): Spec("mlp", 1, (5,), (8, 5)),
    ("square", "small"): Spec("mlp", 1, (32,), (64, 32)),
    ("square", "large"): Spec("mlp", 1, (256,), (512, 512, 256)),
}


def spec(model, size, *, floating=False, times=1):
    """`floating` leaves out the token table, so that the input has a gradient; `times` scales the batch."""
    found = SPECS[model, size]
    return replace(found, batch=found.batch * times, vocabulary=0 if floating else found.vocabulary)
