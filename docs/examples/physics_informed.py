"""A physics-informed network for u'' + u = 0 with u(0) = 0 and u'(0) = 1, whose solution is the sine."""

import numpy as np
from common import mlp, run
from frameworks import predict
from scipy.optimize import minimize

import unigrad as ug


def residual(u, t):
    xp = ug.namespace(t)
    # Each output depends on its own time alone, so the gradient of their sum holds all the derivatives.
    speed = ug.input_grad(u, t)
    acceleration = ug.input_grad(lambda t: ug.input_grad(u, t), t)
    position = u(t)
    errors = xp.concat([acceleration + position, position[:1], speed[:1] - 1], axis=0)
    return xp.mean(errors * errors)


def main(backend):
    u = mlp(backend, 1, 16, 1)
    t = np.linspace(0, np.pi, 32, dtype=np.float32)[:, None]
    step = ug.prepare(ug.param_grad, ug.Functional(residual, u), with_value=True)

    def objective(weights):
        ug.assign(u, weights.astype(np.float32))
        value, grads = step(t)
        return value.loss.item(), grads.flatten().astype(float)

    start = ug.parameters(u).numpy().flatten().astype(float)
    best = minimize(objective, start, jac=True, method="BFGS", options={"maxiter": 150})
    ug.assign(u, best.x.astype(np.float32))

    error = np.abs(predict(backend, u, t) - np.sin(t)).max()
    print(f"  largest difference from the sine: {error:.1e}")
    assert error < 0.01


if __name__ == "__main__":
    run(main)
