"""From a parameter's taps to its factors. The K elements of each sample's objective become samples themselves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from unigrad import arrays
from unigrad.contract.backend import Array, Backend
from unigrad.contract.taps import Contraction, Convolution, Direct, Lookup, Tap
from unigrad.samples.factors import Dense, Factored, Factors, Layout, Outer


def factorise(backend: Backend, taps: Sequence[Tap], parameter: Array) -> Factors | None:
    """The sum of the taps, in full where that is smaller than its factors or cannot be avoided."""
    if not taps:
        return None
    parts = [_factors(backend, tap, backend.shape(parameter), backend.dtype(parameter)) for tap in taps]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Factored) and part.layout == parts[0].layout for part in parts):  # type: ignore[union-attr]
        return _compact(backend, _concatenated(backend, parts))  # type: ignore[arg-type]
    matrices = [part.full(backend) for part in parts]
    return Dense(sum(matrices[1:], matrices[0]))


def _factors(backend: Backend, tap: Tap, shape: tuple[int, ...], dtype: str) -> Factors:
    xp, g = backend.xp, backend.cast(tap.g, dtype)
    batch, outputs, *rest = backend.shape(g)
    samples, size = batch * outputs, math.prod(shape)
    if isinstance(tap, Direct):
        return Dense(xp.reshape(g, (samples, size)))
    a = tap.a if isinstance(tap, Lookup) else backend.cast(tap.a, dtype)
    if outputs > 1:
        own = backend.shape(a)[1:]
        a = xp.broadcast_to(xp.reshape(a, (batch, 1, math.prod(own))), (batch, outputs, math.prod(own)))
        a = xp.reshape(a, (samples, *own))
    if isinstance(tap, Lookup):
        length, width = arrays.size(backend, a) // samples, size // shape[0]
        places = xp.reshape(backend.cast(a, "int32"), (samples, length))
        term = Outer(places, xp.reshape(g, (samples, length, width)), one_hot=True)
        return _compact(backend, Factored((term,), Layout(1, shape[0], width), samples))
    if isinstance(tap, Contraction):
        operands, _, output = tap.equation.partition("->")
        left, _, weight = operands.partition(",")
        sizes = dict(zip(left, backend.shape(a)[1:], strict=True)) | dict(zip(output, rest, strict=True))
        return _compact(backend, _contracted(backend, a, g, (left, weight, output), sizes, samples))
    return _convolved(backend, Convolution(a, xp.reshape(g, (samples, 1, *rest)), tap.window), size)


def _convolved(backend: Backend, tap: Convolution, size: int) -> Factors:
    window, (samples, images, *image) = tap.window, backend.shape(tap.a)
    output = backend.shape(tap.g)[3:]
    channels, filters = (image[-1], output[-1]) if window.channels_last else (image[0], output[0])
    sizes = {
        "n": images,
        "p": math.prod(output) // filters,
        "k": math.prod(window.kernel),
        "g": window.groups,
        "c": channels // window.groups,
        "o": filters // window.groups,
    }
    if _smaller_in_full(sizes["c"] * sizes["k"], sizes["o"], images * sizes["p"]):
        whole = backend.kernel_gradients(tap)
        if whole is not None:
            return Dense(backend.xp.reshape(whole, (samples, size)))
    patches = backend.patches(backend.xp.reshape(tap.a, (samples * images, *image)), window)
    labels = ("npkgc", "kcgo", "npgo") if window.channels_last else ("ngckp", "gock", "ngop")
    return _compact(backend, _contracted(backend, patches, tap.g, labels, sizes, samples))


def _contracted(
    backend: Backend, a: Array, g: Array, labels: tuple[str, str, str], sizes: Mapping[str, int], samples: int
) -> Factored:
    """The factors of an einsum, whose labels are those of `a`, the weight and the output."""
    left, weight, output = ([label for label in own if sizes[label] != 1] for own in labels)
    if summed := [i + 1 for i, label in enumerate(left) if label not in weight and label not in output]:
        a = backend.xp.sum(backend.xp.reshape(a, (samples, *map(sizes.__getitem__, left))), axis=tuple(summed))
        left = [label for label in left if label in weight or label in output]
    groups = [label for label in weight if label in left and label in output]
    steps = [label for label in output if label not in weight]

    def count(own: Sequence[str]) -> int:
        return math.prod(sizes[label] for label in own)

    def factor(array: Array, own: list[str]) -> tuple[list[str], Array]:
        kept = [label for label in weight if label in own and label not in groups]
        order = [own.index(label) for label in (*groups, *steps, *kept)]
        # Axes that stay side by side move as one, which keeps the rank within every framework's limit.
        runs = [[axis] for axis in order[:1]]
        for axis in order[1:]:
            runs[-1:] = [[*runs[-1], axis]] if axis == runs[-1][-1] + 1 else [runs[-1], [axis]]
        if len(runs) > 1:
            stored = sorted(runs)
            array = backend.xp.reshape(array, (samples, *(count([own[axis] for axis in run]) for run in stored)))
            array = backend.xp.permute_dims(array, (0, *(stored.index(run) + 1 for run in runs)))
        return kept, arrays.reshaped(backend, array, (samples * count(groups), count(steps), count(kept)))

    # The side that the parameter stores first gives the rows, so that the product seldom needs a transpose.
    sides = sorted(
        [factor(a, left), factor(g, output)],
        key=lambda side: [weight.index(label) for label in side[0]] or [len(weight)],
    )
    (first, rows), (second, columns) = sides
    order = [*groups, *first, *second]
    layout = Layout(count(groups), count(first), count(second))
    if order != weight:
        layout = layout._replace(split=tuple(map(sizes.__getitem__, order)), axes=tuple(map(order.index, weight)))
    return Factored((Outer(rows, columns),), layout, samples)


def _concatenated(backend: Backend, parts: Sequence[Factored]) -> Factored:
    """Several uses of a parameter are one use with more rows, so the cross terms of its norm need no rule."""
    terms = []
    for one_hot in (False, True):
        if own := [term for part in parts for term in part.terms if term.one_hot == one_hot]:
            terms.append(Outer.joined(backend, own, axis=1))
    return parts[0]._replace(terms=tuple(terms))


def _compact(backend: Backend, factors: Factored) -> Factors:
    height, width, length = factors.layout.height, factors.layout.width, factors.length(backend)
    if all(term.one_hot for term in factors.terms):
        smaller = height * width <= length * max(width, length)
    else:
        smaller = _smaller_in_full(height, width, length)
    return Dense(factors.full(backend)) if smaller or not length else factors


def _smaller_in_full(height: int, width: int, length: int) -> bool:
    """Then it is also the cheaper way to a norm."""
    return height * width <= length * (height + width)
