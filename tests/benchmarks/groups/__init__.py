"""Each file here is one group of cells, and one section of docs/benchmarks.md.

A group has a docstring (the section's text), a `TITLE`, an `ORDER` on the page, a list of `TARGETS`, and
`cells(backend)`, which yields `Cell`s and imports no framework. Size "tiny" is the one that --check runs.
"""

import importlib
import itertools
import pkgutil
from functools import partial

from ..cell import Cell
from ..specs import MODELS, SIZES


def load():
    modules = {m.name: importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)}
    return dict(sorted(modules.items(), key=lambda item: item[1].ORDER))


def grid(backend, ways, calls, models=MODELS, sizes=("tiny", *SIZES)):
    """A cell for each call, model and size, whose contenders are `ways(backend, call, model, size)`."""
    for call, model, size in itertools.product(calls, models, sizes):
        yield Cell(call, model, size, partial(ways, backend, call, model, size))
