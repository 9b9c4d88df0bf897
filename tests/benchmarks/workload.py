"""A model with its data on one backend, and unigrad's ways to call it."""

import functools
import importlib

import unigrad as ug

from .cell import Way, lazy
from .specs import spec

LOSS = "cross_entropy"


def native(backend):
    """The module with that framework's `Workload`, `array`, `wait` and `tiny_function`."""
    return importlib.import_module(f"{__package__}.native.{backend}_ways")


def load(backend, model, size, *, floating=False, times=1):
    """The `Workload`: `.model`, `.x`, `.y`, and one method for each call that lists the native ways."""
    return _build(backend, spec(model, size, floating=floating, times=times))


# Cells share a workload, and so what was compiled for it.
@functools.cache
def _build(backend, shapes):
    return native(backend).Workload(shapes)


def ours(op, model, *args, **options):
    """`op`, called directly and prepared."""
    step = lazy(lambda: ug.prepare(op, model, **options))
    return [
        Way("unigrad direct", "direct", lambda: op(model, *args, **options)),
        Way("unigrad prepared", "prepared", lambda: step(*args)),
    ]


def batch_gradient(work):
    """The plain batch gradient, as the yardstick for time and memory."""
    ways = [way for way in work.param_grad() if way.role != "wrapper" and not way.thorough_only]
    return [Way(f"batch gradient, {way.name}", "batch", way.run) for way in ways]
