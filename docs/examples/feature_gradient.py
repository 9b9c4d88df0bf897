"""A feature map's gradient with respect to the image: what one unit inside the model responds to."""

import numpy as np
from common import digits, run, save_images, trained_cnn, trained_weights
from frameworks import CHANNEL_AXIS

import unigrad as ug


def unit_gradients(backend, model, image, layer, shape, place):
    """The gradient at `image` of the unit at `place`, for each of the layer's first 8 channels."""
    picked = np.zeros((8, *shape), np.float32)
    picked[np.arange(8), *place, np.arange(8)] = 1
    cotangent = np.moveaxis(picked, -1, CHANNEL_AXIS[backend])
    return ug.input_grad(model, np.stack([image] * 8), output=layer, cotangent=cotangent)


def main(backend):
    model = trained_cnn(backend)
    image = digits()[1][0]
    first = unit_gradients(backend, model, image, "conv1", (8, 8, 16), (3, 3))
    second = unit_gradients(backend, model, image, "conv2", (4, 4, 48), (1, 1))

    # A first-layer unit's gradient is its kernel, around its own pixel.
    expected = np.zeros_like(first)
    expected[:, 2:5, 2:5] = np.moveaxis(trained_weights(backend)["conv1.kernel"][:, :, 0, :8], -1, 0)
    np.testing.assert_allclose(first, expected, atol=1e-5)
    # The second-layer unit sees 3x3 pooled cells, which are rows and columns 0 to 5, and one pixel more.
    assert second[:, 6].any() and not second[:, 7].any() and not second[:, :, 7].any()
    print("  the first layer's gradients are its kernels; the second's end at its receptive field")
    save_images(f"feature_gradient-{backend}", {"conv1 units": first, "conv2 units": second})


if __name__ == "__main__":
    run(main)
