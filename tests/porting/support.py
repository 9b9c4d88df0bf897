import importlib

import numpy as np

import unigrad as ug
from unigrad.porting.side import adapted

ARCHITECTURES = ("cnn", "transformer", "lstm")


def build(backend, architecture, fault=None):
    return getattr(importlib.import_module(f"tests.porting.{backend}_models"), architecture)(fault)


def data(architecture, seed=0, backend="torch"):
    """Inputs in the layout of that backend, and labels."""
    random = np.random.default_rng(seed)
    if architecture == "transformer":
        return random.integers(0, 11, (2, 5)), random.integers(0, 11, (2, 5))
    x = random.standard_normal((2, 3, 8, 8) if architecture == "cnn" else (2, 5, 3), np.float32)
    last = architecture == "cnn" and backend in ("tensorflow", "jax")
    return (x.transpose(0, 2, 3, 1) if last else x), random.integers(0, 3, 2)


def output(model, x):
    """By a call that shares no code with `compare`."""
    return ug.param_grad(model, x, training=False, with_value=True)[0].output


def randomised(model, seed=0):
    """With random weights, biases and statistics: defaults of zero and one would hide mistakes."""
    random, models = np.random.default_rng(seed), adapted(model)
    values = {}
    for slot, array in zip(models.slots, models.read(), strict=True):
        if "float" in models.backend.dtype(array):
            shape = tuple(array.shape)
            positive = slot.name.endswith(("var", "variance", "gamma", "scale"))
            values[slot.name] = random.uniform(0.5, 1.5, shape) if positive else random.normal(0, 0.4, shape)
    return ug.assign(model, {name: value.astype(np.float32) for name, value in values.items()})


def original(backend, architecture, seed=0):
    model = build(backend, architecture)
    if any(module.unbuilt for module in adapted(model).modules):
        output(model, data(architecture, seed, backend)[0])
    return randomised(model, seed)
