"""A deterministic policy gradient: the critic's gradient at the action is the actor's cotangent."""

import numpy as np
from common import adam, mlp, run
from frameworks import predict

import unigrad as ug

GAIN = np.array([[1.0, -0.5], [0.3, 0.8], [-0.7, 0.2]], np.float32)
EFFORT = 0.25


def critic(state, action, gain):
    """The value of an action: it should follow `state @ gain`, and effort costs."""
    xp = ug.namespace(action)
    miss = action - xp.matmul(state, gain)
    return -xp.sum(miss * miss + EFFORT * action * action, axis=1)


def main(backend):
    actor = mlp(backend, 3, 2)
    rng = np.random.default_rng(0)

    def gradient():
        state = rng.standard_normal((64, 3), np.float32)
        action = predict(backend, actor, state)
        uphill = ug.input_grad(critic, (state, action, GAIN), wrt=1, backend=backend)
        return ug.param_grad(actor, state, cotangent=-uphill / len(state)).flatten()

    adam(actor, gradient, steps=100, rate=0.1)

    state = rng.standard_normal((64, 3), np.float32)
    error = np.abs(predict(backend, actor, state) - state @ GAIN / (1 + EFFORT)).max()
    print(f"  largest difference from the best action: {error:.1e}")
    assert error < 0.02


if __name__ == "__main__":
    run(main)
