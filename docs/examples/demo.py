"""One trained classifier in four frameworks, and the four gradient calls on each, by one piece of code."""

import time

import numpy as np
from common import BACKENDS, accuracy, cnn, digits, save_images, trained_weights
from frameworks import load, portable
from rich.console import Console
from rich.table import Table

import unigrad as ug

CALLS = {
    "input_grad": lambda model, x, y: ug.input_grad(model, x, y, loss="cross_entropy"),
    "param_grad": lambda model, x, y: ug.param_grad(model, x, y, loss="cross_entropy"),
    "per_sample_grad": lambda model, x, y: ug.per_sample_grad(model, x, y, loss="cross_entropy"),
    "jacobian": lambda model, x, y: ug.jacobian(model, x, batched=True),
}


def comparable(backend, result):
    """The result as one vector, in an order that does not depend on the framework's kernel layout."""
    arrays = portable(backend, result).values() if isinstance(result, ug.Grads) else [result]
    return np.concatenate([array.ravel() for array in arrays])


def timed(call, *args):
    call(*args)  # the first call pays for the framework's own set-up
    start = time.perf_counter()
    result = call(*args)
    return result, time.perf_counter() - start


def main():
    _, x, _, y = digits()
    first = BACKENDS[0]
    print(f"Training a small CNN with {first}, and loading its weights into {', '.join(BACKENDS[1:])}.")
    weights = trained_weights(first)

    table = Table("backend", "accuracy", "call", "time", "difference", "method")
    results = {}
    for backend in BACKENDS:
        model = load(backend, cnn(backend), weights)
        heading = backend, f"{accuracy(backend, model, x, y):.1%}"
        for name, call in CALLS.items():
            result, seconds = timed(call, model, x, y)
            results[backend, name] = result
            got, wanted = comparable(backend, result), comparable(first, results[first, name])
            difference = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
            assert difference < 1e-3, f"{name} on {backend} differs from {first} by {difference:.1e}"
            method = getattr(result, "method", None) or ""
            table.add_row(*heading, name, f"{seconds * 1e3:.1f} ms", f"{difference:.1e}", method)
            heading = "", ""
        table.add_section()
    print(f"Direct calls on {len(x)} test digits, NumPy in and out; the difference from {first} is relative, in L2:")
    Console().print(table)

    shown = [np.flatnonzero(y == digit)[0] for digit in range(10)]
    norms = np.linalg.norm(results[first, "per_sample_grad"].flatten(), axis=1)
    largest = np.argsort(-norms)[:10]
    rows = {
        "test digit": x[shown],
        # The Jacobian's row for the true class: which pixels speak for that digit, and which against.
        **{f"saliency,\n{backend}": results[backend, "jacobian"][shown, y[shown]] for backend in BACKENDS},
        "largest\ngradients": x[largest],
    }
    save_images("demo", rows, {"largest\ngradients": [f"a {y[i]}, norm {norms[i]:.0f}" for i in largest]})
    return results


if __name__ == "__main__":
    main()
