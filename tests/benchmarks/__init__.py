"""unigrad beside its peers: `python -m tests.benchmarks --help`.

To profile one cell, take its ways and call the one that you want:

    from tests.benchmarks import ways

    run = ways("torch", "per_sample_grad", "cnn", "large")["unigrad prepared"]

`tests.benchmarks.workload.load("torch", "cnn", "large")` has just the `.model`, `.x` and `.y`.
"""

from . import groups


def ways(backend, call, model, size):
    """Name -> function without arguments, for each contender in one cell."""
    for group in groups.load().values():
        for cell in group.cells(backend):
            if (cell.call, cell.model, cell.size) == (call, model, size):
                return {way.name: way.run for way in cell.ways()}
    raise LookupError(f"No benchmark cell for {call} on {backend} with the {size} {model}.")
