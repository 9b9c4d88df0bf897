"""Hamiltonian Monte Carlo on a correlated Gaussian, with many chains at once."""

import numpy as np
from common import run

import unigrad as ug

MEAN = np.array([1.0, -2.0])
COVARIANCE = np.array([[1.0, 0.6], [0.6, 2.0]])


def energy(position, mean, precision):
    xp = ug.namespace(position)
    offset = position - mean
    return 0.5 * xp.sum(xp.matmul(offset, precision) * offset, axis=1)


def leapfrog(evaluate, position, momentum, size, steps):
    _, slope = evaluate(position)
    for _ in range(steps):
        momentum = momentum - size / 2 * slope
        position = position + size * momentum
        potential, slope = evaluate(position)
        momentum = momentum - size / 2 * slope
    return position, potential + 0.5 * (momentum**2).sum(1)


def main(backend):
    # A plain function of NumPy arrays names no framework, so `backend=` does.
    step = ug.prepare(ug.input_grad, energy, wrt=0, with_value=True, backend=backend)
    precision = np.linalg.inv(COVARIANCE)

    def evaluate(position):
        value, slope = step((position, MEAN, precision))
        return value.output, slope

    rng = np.random.default_rng(0)
    position, draws = np.zeros((2000, 2)), []
    for _ in range(20):
        momentum = rng.standard_normal(position.shape)
        before = evaluate(position)[0] + 0.5 * (momentum**2).sum(1)
        proposal, after = leapfrog(evaluate, position, momentum, size=0.3, steps=6)
        accepted = np.log(rng.random(len(position))) < before - after
        position = np.where(accepted[:, None], proposal, position)
        draws.append(position)

    samples = np.concatenate(draws[5:])
    print(f"  mean {samples.mean(0).round(2)}, covariance {np.cov(samples.T).round(2).tolist()}")
    assert accepted.mean() > 0.95  # the energy is conserved only if the gradient is right
    np.testing.assert_allclose(samples.mean(0), MEAN, atol=0.03)
    np.testing.assert_allclose(np.cov(samples.T), COVARIANCE, atol=0.05)


if __name__ == "__main__":
    run(main)
