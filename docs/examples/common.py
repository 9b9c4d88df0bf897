"""The data, models and optimiser that the examples share. Nothing here depends on the framework."""

import argparse
import functools
import itertools
import os
from pathlib import Path

import numpy as np
from frameworks import CHANNEL_AXIS, chain, load, portable, predict
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import unigrad as ug

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
BACKENDS = tuple(CHANNEL_AXIS)


def run(main):
    """The command line of an example: the backends to run it on."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", nargs="+", choices=BACKENDS, default=BACKENDS)
    for backend in parser.parse_args().backend:
        print(f"{backend}:")
        main(backend)


def digits():
    """Training images, test images, training labels and test labels. Images are 8x8, from 0 to 1."""
    data = load_digits()
    images, labels = (data.images / 16).astype(np.float32), data.target.astype(np.int32)
    return train_test_split(images, labels, test_size=360, random_state=0, stratify=labels)


def batches(x, y, size):
    """Random batches without end."""
    rng = np.random.default_rng(0)
    while True:
        chosen = rng.choice(len(x), size, replace=False)
        yield x[chosen], y[chosen]


def mlp(backend, *widths):
    """Dense layers `fc1`, `fc2` and so on, with tanh between them."""
    layers = {}
    for number, sizes in enumerate(itertools.pairwise(widths), 1):
        if layers:
            layers[f"tanh{number - 1}"] = ("tanh",)
        layers[f"fc{number}"] = ("dense", *sizes)
    return chain(backend, np.zeros((1, widths[0]), np.float32), **layers)


def cnn(backend):
    """An untrained classifier for the digits."""
    return chain(
        backend,
        np.zeros((1, 8, 8), np.float32),
        image=("add channel",),
        conv1=("conv", 1, 16),
        relu=("relu",),
        pool=("max pool",),
        conv2=("conv", 16, 48),
        features=("relu",),
        mean=("mean of pixels",),
        head=("dense", 48, 10),
    )


@functools.cache
def trained_weights(backend):
    """Train `cnn` on this backend, once in a process, and give its weights in the portable form."""
    x, _, y, _ = digits()
    model, data = cnn(backend), batches(x, y, 64)
    step = ug.prepare(ug.param_grad, model, loss="cross_entropy")
    adam(model, lambda: step(*next(data)).flatten(), steps=300, rate=0.03)
    return portable(backend, ug.parameters(model))


def trained_cnn(backend):
    return load(backend, cnn(backend), trained_weights(backend))


def adam(model, gradient, steps, rate):
    """Train `model` in place. `gradient()` gives a flat NumPy vector; the rate falls to zero."""
    weights = ug.parameters(model).numpy().flatten()
    mean = square = 0
    for count in range(1, steps + 1):
        grad = gradient()
        mean, square = 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad**2
        direction = mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.99**count)) + 1e-8)
        weights = weights - rate * min(1, 2 * (1 - count / steps)) * direction
        ug.assign(model, weights)


def accuracy(backend, model, x, y):
    return float(np.mean(predict(backend, model, x).argmax(-1) == y))


def save_images(name, rows, titles=None):
    """Write build/`name`.png. `rows` maps a label to images; those with a sign are red and blue."""
    count, height, width = next(iter(rows.values())).shape
    figure = Figure(figsize=(1.1 * count + 1.4, 1.15 * len(rows) * height / width + 0.2), layout="constrained")
    for line, (label, images) in zip(figure.subplots(len(rows), count), rows.items(), strict=True):
        line[0].set_ylabel(label, rotation=0, ha="right", va="center")
        for index, (axes, image) in enumerate(zip(line, images, strict=True)):
            top = np.abs(image).max()
            style = {"cmap": "RdBu_r", "vmin": -top} if np.min(images) < 0 else {"cmap": "gray_r", "vmin": 0}
            axes.imshow(image, vmax=top, **style)
            axes.set(xticks=[], yticks=[])
            if label in (titles or {}):
                axes.set_title(titles[label][index], fontsize=8)
    save(figure, name)


def save(figure, name):
    path = Path("build", f"{name}.png")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)
    print(f"  saved {path}")
