"""Vectorises a one-sample pass, and reports what reaches each use of a weight."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays, Gradients, OneSample, pull_mapped
from unigrad.contract.taps import Tap
from unigrad_tensorflow import backward, graphs
from unigrad_tensorflow.rules import Finder, Use, direct


def tap(
    fn: OneSample, batch: Arrays, variables: Arrays, rules: bool, afford: Callable[[int], None]
) -> tuple[list[list[Tap]], Array, Arrays]:
    reached: list[tuple[int, Use]] = []

    def one_sample(sample: Arrays) -> Arrays:
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        with cleanup.Block():
            backward.expect()
            objective, aux = fn(sample, variables)
        finder = Finder(graph.get_operations()[start:]) if rules else None
        uses = [(position, use) for position, v in enumerate(variables) for use in _uses(graph, finder, v)]
        cotangents = _pull_each(objective, [use for _, use in uses])
        reached.clear()
        factors = []
        for (position, use), g in zip(uses, cotangents, strict=True):
            if g is None:
                continue
            reached.append((position, use))
            # Mixed precision casts a weight on its way, and its gradient back.
            dtype = variables[position].dtype
            if use.operand is None:
                afford(position)
            else:
                factors.append(tf.cast(use.operand, dtype) if use.operand.dtype.is_floating else use.operand)
            factors.append(tf.cast(g, dtype))
        return [*factors, objective, *aux]

    stacked = iter(graphs.vectorise(one_sample, batch))
    taps: list[list[Tap]] = [[] for _ in variables]
    for position, use in reached:
        a = None if use.operand is None else next(stacked)
        taps[position].append(use.make(a, next(stacked)))
    return taps, next(stacked), list(stacked)


def _uses(graph: Any, finder: Finder | None, variable: Any) -> list[Use]:
    source = graph.capture(variable.handle if isinstance(variable, tf.Variable) else variable)
    found = None
    if finder is not None and variable.dtype.is_floating:
        found = finder.of_variable(source) if source.dtype == tf.resource else finder.of_tensor(source)
    return found or [direct(source, variable.shape)]


def _pull_each(objective: Array, uses: list[Use]) -> list[Array | None]:
    """For each use, its cotangent from each element of the objective."""

    def pull(cotangents: Gradients) -> Gradients:
        # Not a tape: that makes a loop return its intermediates in a form that cannot be vectorised.
        gradients = backward.gradient(tf.gradients, [objective], [use.output for use in uses], cotangents)
        return [None if g is None else _shaped(g, use.shape) for g, use in zip(gradients, uses, strict=True)]

    count = objective.shape[0]
    if count == 1:
        return [None if g is None else g[None] for g in pull([tf.ones(1, objective.dtype)])]
    return pull_mapped(functools.partial(tf.vectorized_map, warn=False), pull, [tf.eye(count, dtype=objective.dtype)])


def _shaped(array: Array, shape: Any) -> Array:
    return array if array.shape == shape else tf.reshape(array, shape)
