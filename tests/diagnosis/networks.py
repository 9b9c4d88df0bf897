"""A dense network and the ways to cut a path, on each backend."""

import itertools

import numpy as np

import unigrad as ug


def network(backend, sizes, activation="tanh", seed=0, scale=1.0):
    """Its dense layers' names, in order, are in `dense_names`."""
    pairs = list(itertools.pairwise(sizes))
    if backend == "torch":
        from torch import nn

        kind = {"tanh": nn.Tanh, "relu": nn.ReLU, "sigmoid": nn.Sigmoid}[activation]
        model = nn.Sequential(*[layer for m, n in pairs for layer in (nn.Linear(m, n), kind())][:-1])
    elif backend == "tensorflow":
        import keras

        layers = [layer for _, n in pairs for layer in (keras.layers.Dense(n), keras.layers.Activation(activation))]
        model = keras.Sequential([keras.Input(sizes[:1]), *layers[:-1]])
    elif backend == "mxnet":
        nn = ug.load("mxnet").gluon.nn
        model = nn.HybridSequential()
        model.add(*[layer for m, n in pairs for layer in (nn.Dense(n, in_units=m), nn.Activation(activation))][:-1])
        model.initialize()
        model.hybridize()
    else:
        from flax import nnx

        zeros = {"kernel_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}
        model = nnx.Sequential(
            *[x for m, n in pairs for x in (nnx.Linear(m, n, **zeros), getattr(nnx, activation))][:-1]
        )
    random = np.random.default_rng(seed)
    shapes = {name: tuple(array.shape) for name, array in ug.parameters(model).items()}
    values = {name: scale * random.standard_normal(shape) / np.sqrt(max(shape)) for name, shape in shapes.items()}
    return ug.assign(model, {name: value.astype(np.float32) for name, value in values.items()})


def dense_names(model):
    return list(dict.fromkeys(name.rpartition(".")[0] for name in ug.parameters(model)))


def stop(backend):
    """The framework's own function, so that the cut lies on the caller's line."""
    framework = ug.load(backend)
    if backend == "torch":
        return framework.detach
    return {"tensorflow": framework, "mxnet": getattr(framework, "nd", None), "jax": getattr(framework, "lax", None)}[
        backend
    ].stop_gradient


def steeper(backend, factor):
    """The identity, with a backward rule that is off by this factor."""
    framework = ug.load(backend)
    if backend == "tensorflow":
        return framework.custom_gradient(lambda x: (framework.identity(x), lambda gradient: factor * gradient))
    if backend == "jax":
        identity = framework.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, gradient: (factor * gradient,))
        return identity

    def forward(context, x):
        return x * 1

    def backward(context, gradient):
        return factor * gradient

    if backend == "mxnet":
        kind = type("Steeper", (framework.autograd.Function,), {"forward": forward, "backward": backward})
        return lambda x: kind()(x)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Steeper", (framework.autograd.Function,), methods).apply


def batch(seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((3, 4), np.float32), random.standard_normal((3, 4), np.float32)
