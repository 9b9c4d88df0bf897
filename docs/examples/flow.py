"""A normalising flow's log-determinant, from one Jacobian for each sample."""

import numpy as np
from common import mlp, run
from frameworks import predict

import unigrad as ug


def coupling(net, x):
    """Scale and shift the second half by a function of the first, then swap the halves."""
    xp = ug.namespace(x)
    kept, moved = x[:, :2], x[:, 2:]
    scale_and_shift = net(kept)
    return xp.concat([moved * xp.exp(scale_and_shift[:, :2]) + scale_and_shift[:, 2:], kept], axis=1)


def flow(net, x):
    return coupling(net, coupling(net, x))


def main(backend):
    net = mlp(backend, 2, 16, 4)
    x = np.random.default_rng(0).standard_normal((50, 4), np.float32)

    blocks = ug.jacobian(ug.Functional(flow, net), x, batched=True)  # (50, 4, 4)
    log_determinant = np.linalg.slogdet(blocks).logabsdet

    # Each coupling is triangular but for the swap, so it adds the sum of its log-scales.
    halfway = predict(backend, lambda x: coupling(net, x), x)
    expected = sum(predict(backend, net, point[:, :2])[:, :2].sum(1) for point in (x, halfway))
    print(f"  largest difference from the closed form: {np.abs(log_determinant - expected).max():.1e}")
    np.testing.assert_allclose(log_determinant, expected, atol=1e-4)


if __name__ == "__main__":
    run(main)
