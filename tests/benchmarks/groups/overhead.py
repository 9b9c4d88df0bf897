"""The gradient of the sum of `x * x` for eight numbers, where the time is all overhead."""

import numpy as np

import unigrad as ug

from ..targets import Target
from ..workload import native, ours
from . import grid

TITLE = "Overhead of a call"
ORDER = 70


def added_microseconds(result):
    direct, eager = result.seconds("direct"), result.seconds("eager")
    return (direct - eager) * 1e6 if direct and eager else None


TARGETS = [Target("Time that a direct call adds on a tiny function", added_microseconds, at_most=100, unit=" µs")]


def cells(backend):
    return grid(backend, ways, ["input_grad"], ["squares"], ["tiny", "small"])


def ways(backend, call, model, size):
    def squares(x):
        return x * x

    x = native(backend).array(np.arange(8, dtype=np.float32))
    return [*native(backend).tiny_function(squares, x), *ours(ug.input_grad, squares, x)]
