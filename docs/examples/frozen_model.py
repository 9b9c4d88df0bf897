"""Train a small model through a frozen one: an adapter learns to restore faded digits for a classifier."""

import numpy as np
from common import accuracy, adam, batches, digits, mlp, run, trained_cnn
from frameworks import load

import unigrad as ug

MAX_NORM = 1.0


def pipeline(models, images):
    return models["classifier"](models["adapter"](images))


def main(backend):
    x, x_test, y, y_test = digits()
    x, x_test = 0.35 + 0.3 * x, 0.35 + 0.3 * x_test
    models = {"adapter": mlp(backend, 8, 8), "classifier": trained_cnn(backend)}  # the adapter maps each row
    load(backend, models["adapter"], {"fc1.kernel": np.eye(8), "fc1.bias": np.zeros(8)})
    frozen = ug.parameters(models["classifier"]).numpy().flatten()

    # What the pattern leaves out is frozen: the gradient passes through it, and none is computed for it.
    step = ug.prepare(ug.param_grad, ug.Functional(pipeline, models), loss="cross_entropy", params="adapter.*")
    data = batches(x, y, 64)

    def clipped_gradient():
        grads = step(*next(data))
        return grads.flatten() * min(1, MAX_NORM / grads.norm().item())

    adam(models["adapter"], clipped_gradient, steps=100, rate=0.03)

    before = accuracy(backend, models["classifier"], x_test, y_test)
    after = accuracy(backend, lambda images: pipeline(models, images), x_test, y_test)
    print(f"  accuracy on faded digits: {before:.0%} alone, {after:.0%} with the adapter")
    assert before < 0.6 and after > 0.9
    np.testing.assert_array_equal(ug.parameters(models["classifier"]).numpy().flatten(), frozen)


if __name__ == "__main__":
    run(main)
