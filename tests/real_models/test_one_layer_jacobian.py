"""One layer's per-sample Jacobian is a matrix in one line, with no backward pass below that layer."""

import numpy as np
import pytest

import unigrad as ug
from docs.examples.frameworks import CHANNEL_AXIS, chain, portable, predict

from .oracle import normal


def tripwire(backend, trips):
    """The identity, with a backward pass that notes that it ran."""

    def backward(grad):
        trips.append(backend)
        return grad

    framework = ug.load(backend)
    if backend == "tensorflow":
        return framework.custom_gradient(lambda x: (framework.identity(x), backward))
    if backend == "jax":
        identity = framework.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, grad: (backward(grad),))
        return identity
    if backend == "mxnet":
        methods = {"forward": lambda self, x: x.copy(), "backward": lambda self, grad: backward(grad)}
        return lambda x: type("Identity", (framework.autograd.Function,), methods)()(x)

    class Identity(framework.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda context, inputs, output: None)
        backward = staticmethod(lambda context, grad: backward(grad))

    return Identity.apply


@pytest.mark.parametrize("mode", ["auto", "reverse"])
def test_one_layer(backend, mode):
    x, trips = normal(5, 4), []
    below = chain(backend, x, fc=("dense", 4, 6), tanh=("tanh",))
    above = chain(backend, normal(1, 6), chosen=("dense", 6, 7), tanh=("tanh",), head=("dense", 7, 3))
    wire = tripwire(backend, trips)
    model = ug.Functional(lambda m, x: m["above"](wire(m["below"](x))), {"below": below, "above": above})

    matrix = ug.jacobian(model, x, params="above.chosen", batched=True, mode=mode).flatten()

    assert trips == []
    weights, hidden = portable(backend, ug.parameters(above)), predict(backend, below, x)
    slope = 1 - np.tanh(hidden @ weights["chosen.kernel"] + weights["chosen.bias"]) ** 2
    bias = np.einsum("bu,uo->bou", slope, weights["head.kernel"])
    kernel = np.einsum("bou,bi->boui" if CHANNEL_AXIS[backend] == 1 else "bou,bi->boiu", bias, hidden)
    names = [name for name in ug.parameters(above) if name.startswith("chosen")]
    expected = np.hstack([(bias if name.endswith("bias") else kernel).reshape(5 * 3, -1) for name in names])
    np.testing.assert_allclose(matrix, expected, atol=1e-5)

    ug.jacobian(model, x, params="below.fc", batched=True, mode="reverse")
    assert trips  # the wire does work
