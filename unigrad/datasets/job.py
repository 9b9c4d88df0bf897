"""What is computed for each batch, and the description by which a later run knows the same job."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unigrad import nests
from unigrad.arguments.models import Models
from unigrad.arguments.selection import select_params
from unigrad.call import Call
from unigrad.calls.jacobian import jacobian
from unigrad.calls.prepare import prepare
from unigrad.datasets.batches import Batch, checksum, on_host
from unigrad.datasets.fingerprint import fingerprint

# These never change a row, or are described in another way.
_UNDESCRIBED = ("method", "mode", "chunk_size", "backend", "params", "with_value", "update_state", "create_graph")

Columns = list[list[Any]]  # [name, shape] of each array that lies flattened in a row.


class Rows(NamedTuple):
    values: np.ndarray
    columns: Columns | None  # `None` if the call gives one array.
    checksum: str  # The batch's.


class Job:
    def __init__(self, op: Callable[..., Any], model: Any, options: dict[str, Any]) -> None:
        self.op, self.model, self.options = op, model, dict(options)
        self._step = prepare(op, model, **options)
        if "other" in options:
            self.options["other"] = on_host(options["other"])

    def __call__(self, batch: Batch) -> Rows:
        result = self._step(*self._data(batch), **self.options)  # `settle` has replaced some.
        if isinstance(result, np.ndarray):
            return Rows(result, None, batch.checksum)
        leaves, structure = nests.flatten(result, None)
        named = [(path, x) for path, x in zip(structure.paths(), leaves, strict=True) if x is not None]
        values = joined([x.reshape(len(x), math.prod(x.shape[1:])) for _, x in named], axis=1)
        return Rows(values, [[".".join(map(str, path)), list(x.shape[1:])] for path, x in named], batch.checksum)

    def models(self, batch: Batch) -> Models:
        """Lazy layers make their weights from this batch."""
        given: dict[str, Any] = {name: self.options.get(name) for name in ("loss", "training", "backend")}
        with Call(self.model, *self._data(batch), **given) as call:
            return call.models

    def settle(self, models: Models) -> dict[str, Any]:
        """Fix the selection by name, so that it holds for a copy of the model too. Returns the job's description."""
        names = None
        if self.op is not jacobian or self.options.get("params") is not None:
            names = [models.slots[i].name for i in select_params(models, self.options.get("params")).slots]
            self.options["params"] = frozenset(names).__contains__
        self.options["backend"] = models.backend.name
        own = inspect.signature(self.op).parameters.values()
        options = {p.name: p.default for p in own if p.kind is p.KEYWORD_ONLY} | {"training": None} | self.options
        return {
            "call": self.op.__name__,
            "backend": models.backend.name,
            "weights": weights_checksum(models),
            "params": names,
            **{name: _describe(options[name]) for name in sorted(options) if name not in _UNDESCRIBED},
        }

    def signature(self, models: Models) -> str:
        """The modes and the loss's code: all that a folder without fingerprints says of a random job."""
        flags = [flag for flag in nests.flatten(models.modes(), None)[0] if isinstance(flag, bool)]
        loss = self.options.get("loss")
        if inspect.isfunction(loss):
            code = loss.__code__
            return checksum((flags, code.co_code, code.co_consts, code.co_names, loss.__defaults__))
        return checksum((flags, loss))

    def fingerprints(self) -> dict[str, str | None]:
        return {"model": fingerprint(self.model), "loss": fingerprint(self.options.get("loss"))}

    def _data(self, batch: Batch) -> tuple[Any, ...]:
        return (batch.inputs,) if self.op is jacobian else (batch.inputs, batch.targets)


def joined(parts: list[np.ndarray], axis: int) -> np.ndarray:
    """`np.concatenate` would copy a single part, which can be a whole batch's gradients."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def weights(models: Models) -> dict[str, Any]:
    """Name -> native array, for all that a result depends on but random streams."""
    return {slot.name: x for slot, x in zip(models.slots, models.read(), strict=True) if slot.role != "random"}


def weights_checksum(models: Models) -> str:
    with models.backend.scope(False):
        return checksum({name: checksum(models.backend.to_numpy(x)) for name, x in weights(models).items()})


def tolerance(models: Models) -> float:
    """How far rounding may move a batch's rows from one device or method to another, relative to their norm."""
    return 5e-2 if any("float16" in models.backend.dtype(x) for x in weights(models).values()) else 2e-3


def _describe(option: Any) -> Any:
    if isinstance(option, np.generic):
        return option.item()
    if isinstance(option, int | str | None):
        return option
    return "a function" if callable(option) else checksum(option)
