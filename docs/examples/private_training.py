"""Train on the digits with clipped, noised gradients (DP-SGD).

This is the mechanism alone. Privacy accounting is another library's job, such as Opacus's or dp-accounting's,
and a real deployment also needs the sampling that its accountant assumes and a secure source of noise.
"""

import itertools

import numpy as np
from common import accuracy, batches, digits, mlp, run

import unigrad as ug

STEPS, BATCH, RATE, MAX_NORM, NOISE = 200, 128, 1.0, 1.0, 1.0


def problem(backend):
    """The untrained model, the training batches and the test set."""
    x, x_test, y, y_test = digits()
    data = itertools.islice(batches(x.reshape(-1, 64), y, BATCH), STEPS)
    return mlp(backend, 64, 32, 10), data, (x_test.reshape(-1, 64), y_test)


def main(backend):
    model, data, test = problem(backend)
    clipped_sum = ug.prepare(ug.clipped_grad, model, loss="cross_entropy", max_norm=MAX_NORM)
    weights = ug.parameters(model).numpy().flatten()
    rng = np.random.default_rng(0)
    for x, y in data:
        noise = rng.normal(0, NOISE * MAX_NORM, weights.shape).astype(np.float32)
        weights = weights - RATE * (clipped_sum(x, y).flatten() + noise) / BATCH
        ug.assign(model, weights)

    score = accuracy(backend, model, *test)
    print(f"  test accuracy {score:.1%}")
    assert score > 0.9
    return score


if __name__ == "__main__":
    run(main)
