"""FGSM, PGD and DeepFool against a classifier of the digits."""

import numpy as np
from common import accuracy, digits, run, save_images, trained_cnn

import unigrad as ug

BOUND = 0.15


def fgsm(gradient, x, y):
    return np.clip(x + BOUND * np.sign(gradient(x, y)), 0, 1)


def pgd(gradient, x, y, steps=10):
    low, high = np.maximum(x - BOUND, 0), np.minimum(x + BOUND, 1)
    for _ in range(steps):
        x = np.clip(x + BOUND / 4 * np.sign(gradient(x, y)), low, high)
    return x


def deepfool(jacobian, x, y, steps=15):
    """Step each sample that is still right just across the nearest linearised class boundary."""
    rows = np.arange(len(x))
    for _ in range(steps):
        value, slopes = jacobian(x)  # slopes: (sample, class, 8, 8)
        gaps = value.output[rows, y, None] - value.output
        normals = slopes - slopes[rows, y, None]
        lengths = np.linalg.norm(normals, axis=(2, 3)) + 1e-12
        distances = gaps / lengths
        distances[rows, y] = np.inf
        nearest = rows, distances.argmin(1)
        size = (value.output.argmax(1) == y) * (1.02 * distances[nearest] + 1e-3) / lengths[nearest]
        x = np.clip(x + size[:, None, None] * normals[nearest], 0, 1)
    return x


def main(backend):
    model = trained_cnn(backend)
    _, x, _, y = (part[:100] for part in digits())
    gradient = ug.prepare(ug.input_grad, model, loss="cross_entropy")
    jacobian = ug.prepare(ug.jacobian, model, batched=True, with_value=True)
    images = {"clean": x, "FGSM": fgsm(gradient, x, y), "PGD": pgd(gradient, x, y)}
    images["DeepFool"] = deepfool(jacobian, x, y)

    score = {name: accuracy(backend, model, batch, y) for name, batch in images.items()}
    change = {name: np.linalg.norm(batch - x, axis=(1, 2)).mean() for name, batch in images.items()}
    for name in images:
        print(f"  {name:9} accuracy {score[name]:4.0%}, mean L2 change {change[name]:.2f}")
    assert score["clean"] > 0.9 and score["PGD"] <= score["FGSM"] < 0.5 and score["DeepFool"] < 0.1
    assert all(np.abs(images[name] - x).max() <= BOUND + 1e-6 for name in ("FGSM", "PGD"))
    assert change["DeepFool"] < change["FGSM"]  # it seeks the smallest change
    save_images(f"adversarial-{backend}", {name: batch[:8] for name, batch in images.items()})


if __name__ == "__main__":
    run(main)
