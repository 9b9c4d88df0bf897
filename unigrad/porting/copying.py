"""`copy_weights`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from unigrad.arguments.models import Models
from unigrad.calls.public import entry_point
from unigrad.diagnosis.recording import Recorder
from unigrad.diagnosis.subject import Subject
from unigrad.errors import ArgumentError
from unigrad.porting import form
from unigrad.porting.flattening import unify_flattening
from unigrad.porting.inputs import guesses, layouts, on_host
from unigrad.porting.pairing import Pair, pair_layers
from unigrad.porting.side import Side, adapted

Run = tuple[Side, Subject | None]


@entry_point
def copy_weights(
    source: Any, target: Any, *, mapping: Mapping[Any, Any] | None = None, inputs: Any = None, inputs_b: Any = None
) -> Any:
    """Copy weights and running statistics into `target`, and return it: a new one where models are immutable.

    Both models are run to find the order of their layers, on `inputs` or else on a small made-up array. `inputs_b`
    is for a target with inputs of its own. `mapping` takes names in the source to names in the target.
    """
    if inputs is None and inputs_b is not None:
        raise ArgumentError("inputs_b is the target's form of inputs, which were not given. Pass both.")
    inputs, inputs_b = on_host(inputs), on_host(inputs_b)
    if inputs is None:
        (a, subject_a), (b, subject_b) = _guessed(source, target)
    else:
        a, subject_a = _observed("source", [Subject(source, inputs)])
        forms = layouts(inputs, a, adapted(target)) if inputs_b is None else [inputs_b]
        b, subject_b = _observed("target", [Subject(target, own) for own in forms])
    for side in (a, b):
        _require_weights(side)
    unify_flattening(a, subject_a)
    unify_flattening(b, subject_b)
    values = _converted(a, b, pair_layers(a, b, mapping))
    backend = b.models.backend
    with backend.scope(False), backend.scope(any(value.dtype == np.float64 for value in values.values())):
        models = Models(backend, target)
        current = models.read()
        return models.write(
            {i: backend.from_numpy(x, backend.dtype(current[i]), current[i]) for i, x in values.items()}
        )


def _observed(role: str, subjects: Iterable[Subject]) -> tuple[Side, Subject]:
    """The model after a pass on the first inputs that it takes. If it takes none, the error is that of the last."""
    *likelier, last = subjects
    for subject in likelier:
        try:
            return _observed(role, [subject])
        except Exception:  # Whatever the framework raises at a wrong shape.
            continue
    return last.within(lambda call: Side(role, call.models, Recorder(call, unfuse=True).forward())), last


def _guessed(source: Any, target: Any) -> tuple[Run, Run]:
    models = {"source": source, "target": target}
    unseen = {role: Side(role, adapted(model)) for role, model in models.items()}
    runs: dict[str, Run] = {role: (side, None) for role, side in unseen.items()}
    unbuilt = {role: any(module.unbuilt for module in side.models.modules) for role, side in unseen.items()}
    if unbuilt["source"]:
        _require_weights(unseen["source"])
    # A wrong guess must not build a lazy model, and it costs most where each new shape is compiled.
    first, second = sorted(models, key=lambda role: (unbuilt[role], unseen[role].models.backend.immutable))

    def runs_on(role: str, forms: list[np.ndarray]) -> bool:
        if unseen[role].models.backend.immutable:  # It may be a model of one sample.
            forms = forms + [x[0] for x in forms]
        try:
            runs[role] = _observed(role, [Subject(models[role], x) for x in forms])
        except Exception:  # A wrong guess.
            return False
        return True

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for guess in guesses([unseen[first], unseen[second]]):
            if runs_on(first, [guess]) and runs_on(second, layouts(guess, runs[first][0], unseen[second].models)):
                break
    return runs["source"], runs["target"]


def _require_weights(side: Side) -> None:
    lazy = not side.recording and any(module.unbuilt for module in side.models.modules)
    if lazy and not side.floating_slots():
        raise ArgumentError(
            f"The {side.role} must have its weights, but it is not built yet. Call it once, or pass inputs=."
        )
    if not side.floating_slots():
        raise ArgumentError(
            f"The {side.role} must have weights, but has none. For a function, pass ug.Functional(fn, params)."
        )


def _converted(a: Side, b: Side, pairs: list[Pair]) -> dict[int, np.ndarray]:
    """The target's new arrays, by slot."""
    values = {slot: b.values[slot].copy() for pair in pairs for slot in pair.b.slots}
    writes = [(pair, piece, value) for pair in pairs for piece, value in _writes(a, b, pair)]
    for _, piece, value in writes:
        form.put(values[piece.source], piece.view, value / piece.factor)
    for pair, piece, value in writes:
        held = piece.view(values[piece.source])
        if not np.array_equal(
            held, np.broadcast_to(value / piece.factor, held.shape).astype(held.dtype), equal_nan=True
        ):
            sharing = dict.fromkeys(repr(other.a.name) for other, own, _ in writes if own.source == piece.source)
            raise ArgumentError(
                f"Tied weights need equal values, but the target's {b.models.slots[piece.source].name!r} would get "
                f"those of {' and '.join(sharing)}, which differ. Untie it, or pass mapping={{{pair.a.name!r}: None}}."
            )
    return values


def _writes(a: Side, b: Side, pair: Pair) -> list[tuple[form.Piece, Any]]:
    writes: list[tuple[form.Piece, Any]] = []
    for role in {**pair.a.tensors, **pair.b.tensors}:
        given, pieces, default = pair.a.tensors.get(role), pair.b.tensors.get(role), form.default(role)
        if given and pieces:
            parts: list[Any] = [piece.view(a.values[piece.source]) * piece.factor for piece in given]
            if len(given) != len(pieces):
                parts = [sum(parts)] + [0.0] * (len(pieces) - 1)
            if np.shape(parts[0]) != (shape := pieces[0].view(b.values[pieces[0].source]).shape):
                raise _mismatch(pair, f"their {role} has the shapes {np.shape(parts[0])} and {shape}")
            writes += zip(pieces, parts, strict=True)
        elif pair.a.left_out or pair.b.left_out:
            continue
        elif pieces and default is not None:
            writes += [(piece, default) for piece in pieces]
        elif pieces or default is None or np.any(pair.a.read(role, a.values) != default):
            raise _mismatch(pair, f"only the {'target' if pieces else 'source'}'s has a {role}")
    return writes


def _mismatch(pair: Pair, difference: str) -> ArgumentError:
    return ArgumentError(
        f"Paired layers need the same tensors, but of {pair.a} and {pair.b} {difference}. Build the two alike "
        "(Equinox's statistics count if its State is in the Functional), or leave that parameter out with mapping=."
    )
