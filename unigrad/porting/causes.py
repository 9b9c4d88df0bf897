"""The likely cause of the first difference, in a sentence."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from unigrad.porting import agreement, form
from unigrad.porting.side import Side
from unigrad.porting.stations import Both, Station

_erf = np.vectorize(math.erf, otypes=[float])
_SAMPLE = 512  # Elements that a guess is tried on.
_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "no activation": lambda x: x,
    "ReLU": lambda x: np.maximum(x, 0),
    "the exact GELU": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "the tanh approximation of GELU": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "SiLU": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "a sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    **{f"leaky ReLU of slope {s}": lambda x, s=s: np.maximum(x, s * x) for s in (0.01, 0.1, 0.2, 0.3)},  # type: ignore[misc]
}


def forward_cause(station: Station, earlier: Sequence[Station], a: Side, b: Side, tolerance: float) -> str:
    arrives = agreement.beyond(station.input_error, tolerance)
    both = station.inputs if arrives else station.outputs
    assert both
    if broken := [side.role for side, array in zip((a, b), both, strict=True) if np.isnan(array).any()]:
        return f"it {'gets' if arrives else 'gives'} NaN in the {' and the '.join(broken)}"
    for other in earlier:  # Weights whose output shows nowhere, as those inside attention or a position table.
        if other.pair and other.outputs is None and (found := next(_tensors(other, a, b, tolerance), None)):
            return f"in {other.a!r}, {found}"
    if station.pair and not arrives:
        if found := next(itertools.chain(_tensors(station, a, b, tolerance), _settings(station, a, b)), None):
            return found
        if station.inputs:
            return _relation(both, tolerance) or "its input and weights agree, so the layer computes something else"
    elif both[0].shape != both[1].shape:
        return f"its shape is {both[0].shape} in the {a.role} and {both[1].shape} in the {b.role}"
    values = [(f"the input of {s.a!r}", s.inputs) for s in earlier if s.inputs]
    values += [(repr(s.a), s.outputs) for s in earlier if s.outputs]
    found = _recomputed(both, values, (a.role, b.role), tolerance) or _relation(both, tolerance)
    if station.inputs and not arrives:
        kinds = [type(visit.layer).__name__ for visit in station.visits or ()]
        if not found and len(set(kinds)) == 2:
            return f"it is {kinds[0]} in the {a.role} and {kinds[1]} in the {b.role}"
        return found or "its input agrees, so the layer computes something else"
    if found and not station.pair and not arrives:
        return found
    previous = next((s.a for s in reversed(earlier) if s.outputs), None)
    where = f"the difference arises between {previous!r} and it" if previous else "the difference arises before it"
    return f"{where}: {found}" if found else where


def _tensors(station: Station, a: Side, b: Side, tolerance: float) -> Iterator[str]:
    assert station.pair
    ours, theirs = station.pair
    for role in {**ours.tensors, **theirs.tensors}:
        held = [(side, x.read(role, side.values)) for side, x in ((a, ours), (b, theirs)) if role in x.tensors]
        if len(held) == 1:
            if np.any(held[0][1] != form.default(role)) and not (ours.left_out or theirs.left_out):
                yield f"only the {held[0][0].role} has a {role}"
        elif not agreement.error(first := held[0][1], second := held[1][1]) <= tolerance:
            piece = theirs.tensors[role][0]
            stored = b.values[piece.source]
            turned = [second.swapaxes(-1, -2)] if second.ndim > 1 else []
            turned += [piece.view(stored.T)] if stored.ndim == 2 and stored.shape == stored.T.shape else []
            if any(agreement.error(first, array) <= tolerance for array in turned):
                yield f"its {role} is transposed in the {b.role}"
            else:
                how = _relation((first, second), tolerance) or "ug.copy_weights gives the port the original's"
                yield f"its {role} differs: {how}"


def _settings(station: Station, a: Side, b: Side) -> Iterator[str]:
    assert station.pair
    ours, theirs = station.pair
    for name, value in sorted(ours.settings.items(), key=lambda item: item[0] == "padding"):  # It has many spellings.
        other = theirs.settings.get(name, value)
        if value != other:
            hint = '; "same" pads one side more where the total is odd' if "same" in (value, other) else ""
            yield f"its {name} is {value} in the {a.role} and {other} in the {b.role}{hint}"
    if station.kind.endswith("convolution") and not station.inputs:
        yield "its weights agree, but its input is padded differently"


def _relation(both: Both, tolerance: float) -> str | None:
    ours, theirs = both
    if ours.shape != theirs.shape or ours.size < 2:
        return None
    if agreement.error(np.sort(ours, axis=None), np.sort(theirs, axis=None)) <= tolerance:
        return "the values are the same, in another order"
    ratio = float(np.vdot(ours, theirs).real / (np.vdot(ours, ours).real or math.inf))
    if ratio and agreement.error(ours * ratio, theirs) <= 4 * tolerance:
        return f"the second is the first times {ratio:.4g}"
    return None


def _recomputed(both: Both, values: list[tuple[str, Both]], roles: tuple[str, str], tolerance: float) -> str | None:
    """Finds each model's value as an activation of an earlier one, or of the sum of two, pooled or not."""
    if not values or both[0].dtype.kind == "c" or not both[0].size:
        return None
    shape, picked = both[0].shape, np.random.default_rng(0).integers(both[0].size, size=_SAMPLE)
    last = values[-1][1][0]
    if last.ndim == 4 and len(shape) == 2:  # Of the first sample only, and by the cheap activations.
        shape, functions, poolings = last.shape, dict(list(_FUNCTIONS.items())[:2]), list(_poolings(last[0].shape))
        both, picked = (both[0][0], both[1][0]), np.arange(both[0].shape[1])
        sources = [(name, own[0][0]) for name, own in reversed(values) if own[0].shape == shape]
    else:
        functions, poolings = _FUNCTIONS, [form.same]
        sources = [(name, own[0].flat[picked]) for name, own in reversed(values) if own[0].shape == shape]
    sums: list[tuple[tuple[str, ...], np.ndarray]] = [((name,), x) for name, x in sources[:3]]
    sums += [((m, n), x + y) for m, x in sources[:2] for n, y in sources[:12] if m != n]
    tried = [
        (pool(f(x)).ravel(), name, terms) for terms, x in sums for name, f in functions.items() for pool in poolings
    ]

    def recipe(array: np.ndarray) -> tuple[str, tuple[str, ...]] | None:
        found = [(len(terms), agreement.error(array.flat[picked], made), name, terms) for made, name, terms in tried]
        close = [trial for trial in found if trial[1] <= tolerance]
        return min(close, key=lambda trial: trial[:2])[2:] if close else None

    ours, theirs = map(recipe, both)
    if not ours or not theirs:
        return None
    if len(ours[1]) != len(theirs[1]):
        longer = int(len(theirs[1]) > len(ours[1]))
        terms = " + ".join((ours, theirs)[longer][1])
        return f"a residual connection is missing in the {roles[1 - longer]}; the {roles[longer]} has {terms}"
    if ours[0] != theirs[0]:
        return f"the {roles[0]} applies {ours[0]} and the {roles[1]} {theirs[0]}"
    return f"the {roles[0]} uses {' + '.join(ours[1])} and the {roles[1]} {' + '.join(theirs[1])}"


def _poolings(shape: tuple[int, ...]) -> Iterator[form.View]:
    """The usual ways from one feature map, with its channels first or last, to features with channels last."""
    for axis, reduce in itertools.product((0, 2), (np.max, np.mean)):
        height, width = np.delete(shape, axis)
        for rows, columns in {(1, 1), (2, 2), (height, width)}:
            if height % rows == width % columns == 0:
                tiles = (height // rows, rows, width // columns, columns, -1)
                yield functools.partial(_pooled, axis, tiles, reduce)


def _pooled(axis: int, tiles: tuple[int, ...], reduce: Callable[..., np.ndarray], image: np.ndarray) -> np.ndarray:
    return reduce(np.moveaxis(image, axis, -1).reshape(tiles), axis=(1, 3))


def parameter_cause(station: Station, stations: Sequence[Station], a: Side, b: Side) -> str | None:
    if station.frozen:
        return f"it is frozen in the {station.frozen}"
    assert station.pair
    for other in stations:
        if other.pair and other.pair is not station.pair:
            shared = [bool(x.slots & y.slots) for x, y in zip(station.pair, other.pair, strict=True)]
            fused = any(x.owner == y.owner and x.part != y.part for x, y in zip(station.pair, other.pair, strict=True))
            if shared[0] != shared[1] and not fused:
                tied, untied = (a, b) if shared[0] else (b, a)
                return (
                    f"its weights are tied to those of {other.a!r} in the {tied.role}, and untied in the {untied.role}"
                )
    return None


def on_kink(station: Station, tolerance: float) -> str | None:
    """Gradients that differ only where the value is exactly one number, as `abs` and `maximum` do at 0."""
    if not station.gradients or not station.outputs:
        return None
    differs = ~(agreement.errors(*station.filled_gradients()) <= tolerance)
    values = np.unique(station.outputs[0][differs])
    if differs.all() or not 0 < len(values) <= 2 or np.any(values != np.round(values, 2)):
        return None
    at = " or ".join(f"{value + 0:g}" for value in values)
    return (
        f"the gradients differ only where the value is exactly {at}: a kink, where the two follow different conventions"
    )


def gradient_relation(station: Station, tolerance: float) -> str | None:
    return _relation(station.filled_gradients(), tolerance) if station.gradients else None
