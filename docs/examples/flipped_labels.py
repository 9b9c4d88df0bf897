"""Flip some of the digits' labels, train on them, and find them again.

A sample that contradicts its neighbours keeps a large gradient. Its self-influence, g' F^-1 g for the Fisher
matrix F, also asks how rare that gradient's direction is; projections make F small enough to invert.
"""

import tempfile

import numpy as np
from common import adam, batches, digits, mlp, run, save
from matplotlib.figure import Figure

import unigrad as ug

FLIPPED, DIM, LOSS = 72, 256, "cross_entropy"  # one label in twenty


def main(backend):
    images, _, truth, _ = digits()
    x, y, rng = images.reshape(-1, 64), truth.copy(), np.random.default_rng(0)
    flipped = rng.choice(len(y), FLIPPED, replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, 10, FLIPPED)) % 10

    model, data = mlp(backend, 64, 32, 10), batches(x, y, 128)
    step = ug.prepare(ug.param_grad, model, loss=LOSS)
    adam(model, lambda: step(*next(data)).flatten(), steps=100, rate=0.02)

    loader = list(zip(np.split(x, 3), np.split(y, 3), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        norms = ug.map_dataset(ug.per_sample_norm, model, loader, out=f"{folder}/norms", loss=LOSS)[:]
        rows = ug.map_dataset(ug.projected_grad, model, loader, out=f"{folder}/rows", loss=LOSS, dim=DIM)[:]
    fisher = rows.T @ rows / len(rows)
    damped = fisher + np.trace(fisher) / DIM * np.eye(DIM)
    scores = {"gradient norm": norms, "self-influence": np.sum(rows * np.linalg.solve(damped, rows.T).T, axis=1)}

    found = {name: np.isin(np.argsort(-score), flipped).cumsum() / FLIPPED for name, score in scores.items()}
    plot(found, images, y, truth, np.argsort(-norms)[:12])
    for name, share in found.items():
        print(f"  the tenth of the samples with the largest {name} holds {share[len(y) // 10]:.0%} of the flips")
        assert share[len(y) // 10] > 0.95


def plot(found, images, labels, truth, suspects):
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    left, right = figure.subfigures(1, 2)
    axes, checked = left.subplots(), np.arange(1, 4 * FLIPPED)
    for name, share in found.items():
        axes.plot(checked, 100 * share[checked - 1], label=f"by {name}")
    axes.plot(checked, 100 * checked / len(labels), color="gray", linestyle=":", label="at random")
    axes.set(xlabel=f"samples checked, of {len(labels):,}", ylabel=f"% found of {FLIPPED} flipped labels")
    axes.legend(loc="center right")
    right.suptitle("The largest gradients", fontsize=10)
    for axes, index in zip(right.subplots(3, 4).flat, suspects, strict=True):
        axes.imshow(images[index], cmap="gray_r")
        axes.set_title(f"label {labels[index]}, was {truth[index]}", fontsize=8)
        axes.set(xticks=[], yticks=[])
    save(figure, "flipped_labels")


if __name__ == "__main__":
    run(main)
