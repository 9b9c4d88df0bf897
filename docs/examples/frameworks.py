"""The one file here that names a framework: it builds the same small models in all four.

A model is a chain of named layers. Each layer is a kind with its sizes, such as `("dense", 64, 10)`.
"""

from collections import OrderedDict

import numpy as np

import unigrad as ug

# Where a convolution's output has its channels. The frameworks that put them first also put outputs first
# in their kernels.
CHANNEL_AXIS = {"torch": 1, "tensorflow": -1, "mxnet": 1, "jax": -1}


def _torch(layers):
    from torch import nn

    class Mean(nn.Module):
        def __init__(self, axes):
            super().__init__()
            self.axes = axes

        def forward(self, x):
            return x.mean(self.axes)

    kinds = {
        "dense": nn.Linear,
        "conv": lambda inputs, outputs: nn.Conv2d(inputs, outputs, 3, padding=1),
        "embedding": nn.Embedding,
        "relu": nn.ReLU,
        "tanh": nn.Tanh,
        "max pool": lambda: nn.MaxPool2d(2),
        "add channel": lambda: nn.Unflatten(1, (1, -1)),
        "mean of pixels": lambda: Mean((2, 3)),
        "mean of tokens": lambda: Mean(1),
    }
    return nn.Sequential(OrderedDict((name, kinds[kind](*sizes)) for name, (kind, *sizes) in layers.items()))


def _tensorflow(layers):
    import keras

    class Chain(keras.Model):  # a Sequential would fix the shape of its input at the first call
        def __init__(self):
            super().__init__()
            for name, (kind, *sizes) in layers.items():
                setattr(self, name, kinds[kind](*sizes))

        def call(self, x):
            for name in layers:
                x = getattr(self, name)(x)
            return x

    nn = keras.layers
    kinds = {
        "dense": lambda inputs, outputs: nn.Dense(outputs),
        "conv": lambda inputs, outputs: nn.Conv2D(outputs, 3, padding="same"),
        "embedding": nn.Embedding,
        "relu": nn.ReLU,
        "tanh": lambda: nn.Activation("tanh"),
        "max pool": nn.MaxPool2D,
        "add channel": lambda: nn.Lambda(lambda x: x[..., None]),
        "mean of pixels": nn.GlobalAveragePooling2D,
        "mean of tokens": nn.GlobalAveragePooling1D,
    }
    return Chain()


def _mxnet(layers):
    nn = ug.load("mxnet").gluon.nn
    kinds = {
        "dense": lambda inputs, outputs: nn.Dense(outputs, in_units=inputs, flatten=False),
        "conv": lambda inputs, outputs: nn.Conv2D(outputs, 3, padding=1, in_channels=inputs),
        "embedding": nn.Embedding,
        "relu": lambda: nn.Activation("relu"),
        "tanh": lambda: nn.HybridLambda("tanh"),
        "max pool": nn.MaxPool2D,
        "add channel": lambda: nn.HybridLambda(lambda F, x: x.expand_dims(1)),
        "mean of pixels": lambda: nn.HybridLambda(lambda F, x: x.mean(axis=(2, 3))),
        "mean of tokens": lambda: nn.HybridLambda(lambda F, x: x.mean(axis=1)),
    }
    model = nn.HybridSequential()
    for name, (kind, *sizes) in layers.items():
        model.register_child(kinds[kind](*sizes), name)
    model.initialize()
    return model


def _jax(layers):
    from flax import nnx

    class Apply(nnx.Module):
        def __init__(self, function):
            self.function = function

        def __call__(self, x):
            return self.function(x)

    class Chain(nnx.Module):
        def __init__(self):
            for name, (kind, *sizes) in layers.items():
                setattr(self, name, kinds[kind](*sizes))

        def __call__(self, x):
            for name in layers:
                x = getattr(self, name)(x)
            return x

    blank = {"rngs": nnx.Rngs(0)}
    zeros = nnx.initializers.zeros  # `chain` sets the weights
    kinds = {
        "dense": lambda inputs, outputs: nnx.Linear(inputs, outputs, kernel_init=zeros, **blank),
        "conv": lambda inputs, outputs: nnx.Conv(inputs, outputs, (3, 3), kernel_init=zeros, **blank),
        "embedding": lambda count, width: nnx.Embed(count, width, embedding_init=zeros, **blank),
        "relu": lambda: Apply(nnx.relu),
        "tanh": lambda: Apply(nnx.tanh),
        "max pool": lambda: Apply(lambda x: nnx.max_pool(x, (2, 2), (2, 2))),
        "add channel": lambda: Apply(lambda x: x[..., None]),
        "mean of pixels": lambda: Apply(lambda x: x.mean((1, 2))),
        "mean of tokens": lambda: Apply(lambda x: x.mean(1)),
    }
    return Chain()


def array(backend, values):
    """A native array with these NumPy values."""
    framework = ug.load(backend)
    if backend == "mxnet":
        return framework.nd.array(values, dtype=values.dtype)
    if backend == "jax":
        return framework.numpy.asarray(values)
    return framework.tensor(values) if backend == "torch" else framework.constant(values)


def predict(backend, model, x):
    """The model's plain output for the NumPy array `x`. unigrad has no part in it."""
    output = model(array(backend, x))
    if backend == "mxnet":
        return output.asnumpy()
    return np.asarray(output.detach() if backend == "torch" else output)


def chain(backend, example, **layers):
    """The model, with the same random weights on every backend. `example` is a batch that it takes."""
    model = {"torch": _torch, "tensorflow": _tensorflow, "mxnet": _mxnet, "jax": _jax}[backend](layers)
    predict(backend, model, example)  # Keras makes its weights on the first call
    rng, weights = np.random.default_rng(0), {}
    for name, (kind, *sizes) in layers.items():
        if kind == "embedding":
            weights[f"{name}.table"] = rng.normal(0, 0.1, sizes)
        elif sizes:
            shape = (3, 3, *sizes) if kind == "conv" else sizes
            weights[f"{name}.kernel"] = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[-1])
    return load(backend, model, weights)


def _portable_form(backend, name, dimensions):
    """A parameter's name, and the order of its axes, in the form that all four can load."""
    layer, _, leaf = name.rpartition(".")
    axes = tuple(range(dimensions))
    if leaf == "bias":
        return name, axes
    if layer == "embedding":
        return f"{layer}.table", axes
    return f"{layer}.kernel", (*axes[2:], 1, 0) if CHANNEL_AXIS[backend] == 1 else axes


def portable(backend, grads):
    """Weights or gradients under one set of names, with kernels as (..., inputs, outputs)."""
    leading = 0 if grads.method is None else 1  # per-sample results have the samples first
    values = {}
    for name, value in grads.numpy().items():
        key, axes = _portable_form(backend, name, value.ndim - leading)
        values[key] = value.transpose(*range(leading), *(axis + leading for axis in axes))
    return dict(sorted(values.items()))


def load(backend, model, weights):
    """Set the model's weights from the portable form."""
    values = {}
    for name, parameter in ug.parameters(model).items():
        key, axes = _portable_form(backend, name, len(parameter.shape))
        values[name] = weights[key].transpose(np.argsort(axes)).astype(np.float32)
    return ug.assign(model, values)
