"""`compare`: a port's outputs and gradients against the original's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from unigrad.arguments.models import holder
from unigrad.calls.public import entry_point
from unigrad.diagnosis.subject import Subject, lenient_mode
from unigrad.errors import ArgumentError
from unigrad.porting import agreement
from unigrad.porting.inputs import framework_of, on_host
from unigrad.porting.passes import Passes
from unigrad.porting.verdict import Comparison, Verdict


@entry_point
def compare(
    a: Any,
    b: Any,
    inputs: Any,
    targets: Any = None,
    *,
    loss: Any = None,
    mapping: Mapping[Any, Any] | None = None,
    inputs_b: Any = None,
    targets_b: Any = None,
    loss_b: Any = None,
    training: bool | None = False,
    tolerance: float | None = None,
    backend: str | tuple[str, str] | None = None,
) -> Comparison:
    """Outputs, input and parameter gradients, and each paired layer's activation and gradient, element by element.

    Images are moved to the channel order of `b`. Without a loss, the outputs get random weights. `tolerance` is
    relative, and by default fits the dtype. `backend` names the framework of plain functions: one for both, or a pair.
    """
    mode = lenient_mode(training)
    if tolerance is not None and not (isinstance(tolerance, int | float | np.floating) and 0 <= tolerance < math.inf):
        raise ArgumentError(f"tolerance must be a finite number that is not negative, got {tolerance!r}.")
    if loss is None and loss_b is not None:
        raise ArgumentError("loss_b is the port's form of loss, which was not given. Pass both.")
    names = backend if isinstance(backend, tuple | list) else [_framework(model, backend, inputs) for model in (a, b)]
    if len(names) != 2:
        raise ArgumentError(f"backend must be one name or a pair of names, got {backend!r}.")
    original = Subject(a, on_host(inputs), on_host(targets), loss, mode, names[0])
    port = dataclasses.replace(original, model=b, loss=loss_b or loss, backend=names[1])
    port = port if targets_b is None else dataclasses.replace(port, targets=on_host(targets_b))
    with np.errstate(all="ignore"):
        passes = Passes(original, port, on_host(inputs_b), mapping)
        tolerance = agreement.tolerance_of(passes.dtypes) if tolerance is None else float(tolerance)
        return Verdict(passes, tolerance).report()


def _framework(model: Any, named: str | None, inputs: Any) -> str | None:
    return framework_of(holder(model)) or named or framework_of(inputs)
