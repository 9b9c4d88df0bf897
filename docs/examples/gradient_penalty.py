"""A WGAN critic with a gradient penalty: a gradient of a loss that holds a gradient."""

import numpy as np
from common import adam, mlp, run
from frameworks import predict

import unigrad as ug

SHIFT = np.array([3.0, 4.0], np.float32)
PENALTY = 10.0


def critic_loss(critic, real, fake, between):
    xp = ug.namespace(real)
    slope = ug.input_grad(critic, between)  # stays differentiable inside another unigrad call
    excess = xp.sqrt(xp.sum(slope * slope, axis=1)) - 1
    return xp.mean(critic(fake) - critic(real)) + PENALTY * xp.mean(excess * excess)


def main(backend):
    rng = np.random.default_rng(0)

    def draw(count):
        real, fake = 0.3 * rng.standard_normal((2, count, 2), np.float32)
        real, fake = real + SHIFT / 2, fake - SHIFT / 2
        return real, fake, fake + rng.random((count, 1), np.float32) * (real - fake)

    critic = mlp(backend, 2, 32, 1)
    step = ug.prepare(ug.param_grad, ug.Functional(critic_loss, critic))
    adam(critic, lambda: step(draw(128)).flatten(), steps=200, rate=0.02)

    # For clouds a distance d apart, the best slope s minimises PENALTY * (s - 1)^2 - s * d.
    distance = np.linalg.norm(SHIFT)
    expected = distance * (1 + distance / (2 * PENALTY))
    real, fake, _ = draw(2000)
    gap = np.mean(predict(backend, critic, real) - predict(backend, critic, fake))
    print(f"  the critic's gap is {gap:.2f}; in theory {expected:.2f}")
    np.testing.assert_allclose(gap, expected, rtol=0.03)


if __name__ == "__main__":
    run(main)
