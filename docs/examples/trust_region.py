"""One TRPO step: a flat gradient, and conjugate gradients on Hessian-vector products of the KL divergence."""

import numpy as np
from common import mlp, run
from frameworks import predict
from scipy.sparse.linalg import LinearOperator, cg

import unigrad as ug

RADIUS = 0.01


def divergence(means, old_means):
    """The mean KL divergence between Gaussian policies of unit variance."""
    change = means - old_means
    return 0.5 * ug.namespace(means).sum(change * change) / means.shape[0]


def main(backend):
    rng = np.random.default_rng(0)
    policy = mlp(backend, 4, 2)
    states = rng.standard_normal((200, 4), np.float32) * np.float32([1, 2, 0.5, 3])
    means = predict(backend, policy, states)
    noise = rng.standard_normal(means.shape, np.float32)  # the actions taken were means + noise
    scores = noise * (noise[:, :1] * states[:, :1] - noise[:, 1:])  # advantage * d log p / d mean

    gradient = ug.param_grad(policy, states, cotangent=scores / len(states)).flatten()

    def fisher(vector):
        return ug.hvp(policy, states, means, loss=divergence, params="*", vector=vector).flatten()

    direction, _ = cg(LinearOperator((len(gradient),) * 2, fisher, dtype=np.float32), gradient, maxiter=20)
    step = direction * np.sqrt(2 * RADIUS / (direction @ fisher(direction)))
    ug.assign(policy, ug.parameters(policy).numpy().flatten() + step)

    # For a linear policy, the natural gradient is the least-squares fit of the scores.
    features = np.column_stack([states, np.ones(len(states))])
    fit = features @ np.linalg.lstsq(features, scores)[0]
    new_means = predict(backend, policy, states)
    print(f"  KL divergence after the step: {divergence(new_means, means):.4f}; the radius is {RADIUS}")
    np.testing.assert_allclose(new_means - means, fit * np.sqrt(RADIUS / divergence(fit, 0)), atol=1e-4)


if __name__ == "__main__":
    run(main)
