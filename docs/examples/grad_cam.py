"""Grad-CAM: where in the image a classifier finds its evidence for a class."""

import numpy as np
from common import digits, run, save_images, trained_cnn, trained_weights
from frameworks import CHANNEL_AXIS

import unigrad as ug


def class_score(logits, one_hot):
    return logits * one_hot


def main(backend):
    model = trained_cnn(backend)
    _, x, _, y = digits()
    # Each image has a digit in its left or right half. The model pools over all pixels, so any width will do.
    x, y, blank = x[:8], y[:8], np.zeros((8, 8, 8), np.float32)
    on_left = np.arange(8) % 2 == 0
    images = np.where(on_left[:, None, None], np.dstack([x, blank]), np.dstack([blank, x]))

    found = ug.layer_grad(model, images, np.eye(10, dtype=np.float32)[y], loss=class_score, layers="features")
    maps, grads = (np.moveaxis(array, CHANNEL_AXIS[backend], -1) for array in found["features"])
    heat = np.maximum((maps * grads.mean((1, 2), keepdims=True)).sum(-1), 0)

    # After global average pooling, Grad-CAM's weights are the head's own, over the number of pixels.
    head = trained_weights(backend)["head.kernel"][:, y] / heat[0].size
    np.testing.assert_allclose(heat, np.maximum(np.einsum("bhwc,cb->bhw", maps, head), 0), atol=1e-4)
    share = np.where(on_left, heat[:, :, :4].sum((1, 2)), heat[:, :, 4:].sum((1, 2))).sum() / heat.sum()
    print(f"  {share:.0%} of the heat lies on the half with the digit")
    assert share > 0.75
    save_images(f"grad_cam-{backend}", {"image": images, "Grad-CAM": heat})


if __name__ == "__main__":
    run(main)
