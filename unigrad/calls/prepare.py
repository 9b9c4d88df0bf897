"""`prepare`: a call, traced and compiled once for each shape."""

import inspect
from collections.abc import Callable
from typing import Any

from unigrad.call import Options
from unigrad.errors import ArgumentTypeError
from unigrad.staging import Prepared

_CALLS = [
    "input_grad",
    "param_grad",
    "layer_grad",
    "jacobian",
    "jvp",
    "hvp",
    "per_sample_grad",
    "per_sample_norm",
    "clipped_grad",
    "grad_gram",
    "projected_grad",
]


class Step:
    """A prepared call: `step(inputs, targets)`. Keywords replace the options, and `model=` the model, for one call."""

    def __init__(self, op: Callable[..., Any], model: Any, options: dict[str, Any]) -> None:
        self._op, self._prepared, self._options = op, Prepared(model), options

    def __call__(self, inputs: Any, targets: Any = None, *, model: Any = None, **options: Any) -> Any:
        prepared = self._prepared if model is None else self._prepared.with_model(model)
        data = (inputs,) if targets is None else (inputs, targets)
        return self._op(prepared, *data, **(self._options | options))


def prepare(op: Callable[..., Any], model: Any, **options: Any) -> Step:
    """`op` on `model`, traced and compiled once for each shape.

    The step reads the current weights and modes on each call. Other Python state is fixed at the trace.
    """
    if not (inspect.isfunction(op) and op.__module__.startswith("unigrad.") and op.__name__ in _CALLS):
        raise ArgumentTypeError(f"prepare takes one of unigrad's calls first, such as ug.input_grad, got {op!r}.")
    known = {*inspect.signature(op).parameters, *Options.__annotations__} - {
        "model",
        "inputs",
        "targets",
        "options",
    }
    for name in options.keys() - known:
        raise ArgumentTypeError(f"{op.__name__} takes the options {', '.join(sorted(known))}, got {name!r}.")
    return Step(op, model, options)
