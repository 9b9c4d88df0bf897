"""A model with all that it takes to run it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from unigrad.call import Call
from unigrad.diagnosis.inspectors import inspector_of
from unigrad.errors import ArgumentError, check_choice

T = TypeVar("T")
INFERENCE = "inference"  # As `training`: False where the model has a mode.


def lenient_mode(training: bool | None) -> Any:
    """For a call whose default is `training=False`, which a bare function would refuse."""
    check_choice("training", training, (None, True, False))
    return INFERENCE if training is False else training


@dataclass(frozen=True)
class Subject:
    model: Any
    inputs: Any
    targets: Any = None
    loss: Any = None
    training: Any = INFERENCE
    backend: str | None = None

    def within(self, work: Callable[[Call], T]) -> T:
        if self.training == INFERENCE:
            try:
                return replace(self, training=False).within(work)
            except ArgumentError:  # A bare function has no mode. Any other fault comes again.
                return replace(self, training=None).within(work)
        options = {"loss": self.loss, "training": self.training, "backend": self.backend, "with_value": True}
        with Call(self.model, self.inputs, self.targets, **options) as call, inspector_of(call.backend).eagerly():
            call.guard()
            return work(call)
