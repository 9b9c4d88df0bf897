"""Token saliency: integer tokens have no gradient, so take it at the embedding's output."""

import numpy as np
from common import adam, batches, run, save
from frameworks import chain
from matplotlib.figure import Figure

import unigrad as ug

VERDICTS = ["dull", "awful", "superb", "moving"]  # the first two are class 0
WORDS = np.array([*VERDICTS, "the", "film", "plot", "was", "and", "cast", "quite", "a", "its", "music"])


def reviews(count, rng):
    """Random filler with one verdict, the verdict's class, and its place."""
    tokens = rng.integers(len(VERDICTS), len(WORDS), (count, 8), np.int32)
    verdicts, places = rng.integers(len(VERDICTS), size=count, dtype=np.int32), rng.integers(8, size=count)
    tokens[np.arange(count), places] = verdicts
    return tokens, verdicts // 2, places


def main(backend):
    rng = np.random.default_rng(0)
    tokens, labels, _ = reviews(500, rng)
    model = chain(
        backend,
        tokens[:1],
        embedding=("embedding", len(WORDS), 8),
        mean=("mean of tokens",),
        hidden=("dense", 8, 8),
        tanh=("tanh",),
        head=("dense", 8, 2),
    )
    step, data = ug.prepare(ug.param_grad, model, loss="cross_entropy"), batches(tokens, labels, 64)
    adam(model, lambda: step(*next(data)).flatten(), steps=60, rate=0.05)

    tokens, labels, places = reviews(64, rng)
    vectors, grads = ug.layer_grad(model, tokens, labels, loss="cross_entropy", layers="embedding")["embedding"]
    saliency = np.abs((vectors * grads).sum(-1))  # gradient times input
    hits = saliency.argmax(1) == places
    print(f"  the verdict is the most salient word in {hits.sum()} of {len(hits)} reviews")
    assert hits.all()

    figure = Figure(figsize=(7, 2.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(saliency[:6] / saliency[:6].sum(1, keepdims=True), cmap="Oranges", vmin=0, vmax=1.2, aspect="auto")
    for (row, column), word in np.ndenumerate(WORDS[tokens[:6]]):
        axes.text(column, row, word, ha="center", va="center")
    axes.set(xticks=[], yticks=[], title="Each word's share of the saliency, one review to a row")
    save(figure, f"token_saliency-{backend}")


if __name__ == "__main__":
    run(main)
