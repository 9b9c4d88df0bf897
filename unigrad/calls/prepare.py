"""`prepare`: a call, traced and compiled once for each shape."""

from collections.abc import Callable
from typing import Any

from unigrad import cleanup
from unigrad.calls.public import KEYWORDS, check_keywords, shielded
from unigrad.errors import ArgumentTypeError
from unigrad.prepared.cache import Prepared, Trail, Watched
from unigrad.prepared.replay import Replay


class Step:
    """A prepared call: `step(inputs, targets)`. Keywords replace the options, and `model=` the model, for one call."""

    def __init__(self, op: Callable[..., Any], model: Any, options: dict[str, Any]) -> None:
        self._op, self._prepared, self._options = op, Prepared(model), options
        self._replay: Replay | None = None

    @cleanup.protected
    def __call__(self, inputs: Any, targets: Any = None, *, model: Any = None, **options: Any) -> Any:
        given = [inputs] if targets is None else [inputs, targets]
        as_prepared = model is None and not options
        if as_prepared and self._replay:
            result = shielded(self._replay.run)(self._prepared, given)
            if result is not NotImplemented:
                return result
        prepared, trail = self._prepared if model is None else self._prepared.with_model(model), Trail()
        try:
            result = self._op(Watched(prepared, trail), *given, **(self._options | options))
            if as_prepared:
                self._replay = Replay.of(trail, given, result) or self._replay
        finally:
            trail.call = None  # A cycle, which would keep the result's memory until the next collection.
        return result


def prepare(op: Callable[..., Any], model: Any, **options: Any) -> Step:
    """`op` on `model`, traced and compiled once for each shape.

    The step reads the current weights and modes on each call. Other Python state is fixed at the trace.
    """
    if not any(op is call for call in KEYWORDS):
        raise ArgumentTypeError(f"prepare takes one of unigrad's calls first, such as ug.input_grad, got {op!r}.")
    check_keywords(f"A prepared {op.__name__}", options, KEYWORDS[op] - {"model", "inputs", "targets"})
    return Step(op, model, options)
