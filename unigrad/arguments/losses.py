"""The `loss` argument: from a model's output to one real number."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unigrad import arrays, registry
from unigrad.contract.backend import Array, Backend
from unigrad.errors import ArgumentError, ArgumentTypeError, disconnected

IGNORED_LABEL = -100
PROBABILITIES = 0  # In place of a number of classes: labels are anything from 0 to 1.
WEIGHTS = -1  # Likewise: soft labels, of which none is left out or negative.


def resolve(loss: Any, has_targets: bool) -> Any:
    """A known name, a function of `(output, targets)` or `(output)`, or `None`."""
    if loss is None:
        if has_targets:
            raise ArgumentError(
                "targets need a loss, and none was given. Pass a name such as loss='cross_entropy', "
                "or loss=lambda output, targets: ...; several inputs go in one tuple."
            )
        return None
    if isinstance(loss, str):
        if loss not in _NAMED:
            raise ArgumentError(f"loss must be a function or one of {', '.join(map(repr, _NAMED))}, got {loss!r}.")
        if not has_targets:
            raise ArgumentError(f"loss={loss!r} needs targets, and none were given. Pass them after the inputs.")
        return loss
    if not callable(loss) or inspect.isclass(loss):
        raise ArgumentTypeError(f"loss must be a name, a function or a loss object (not its class), got {loss!r}.")
    guest = registry.guest_of_function(loss)
    return (guest and guest.adapt_loss(loss)) or loss


def evaluate(backend: Backend, loss: Any, output: Any, targets: Any, all_count: bool) -> tuple[Array, int | None]:
    """The objective, and the number of classes to check the labels against. `all_count`: none is to be left out."""
    if loss is None:
        return _total(
            backend, output, "Without a loss, the model's output", "loss=lambda output: output.logits.sum()"
        ), None
    if not isinstance(loss, str):
        loss = backend.traceable(loss)
        value = loss(output) if targets is None else loss(output, targets)
        return _total(backend, value, "The loss's result", "a loss that returns one"), None
    _refuse_cut(backend, output)
    for role, value in (("the model's output", output), ("targets", targets)):
        if not backend.is_array(value):
            raise ArgumentTypeError(
                f"loss={loss!r} needs {role} to be one array of numbers, got {arrays.describe(backend, value)}. "
                "Pick the array yourself, as in loss=lambda output, targets: f(output.logits, targets)."
            )
    if not arrays.is_inexact(backend, output):
        raise disconnected("what was asked for", f"the output is {arrays.describe(backend, output)}")
    return _NAMED[loss](backend, arrays.widened(backend, output), targets, all_count)


class Labels:
    """A named loss's targets, read once. Their upper bound is known only after the pass."""

    def __init__(self, values: np.ndarray) -> None:
        self._values = values
        self.all_count = not values.size or bool(values.min() >= 0)

    def check(self, classes: int) -> None:
        if classes == WEIGHTS:
            if not self.all_count and (self._values < 0).any():
                raise ArgumentError(
                    f"Probabilities must not be negative, got {self._values[self._values < 0][0]:g}. "
                    f"Give a sample that is to add nothing zeros; {IGNORED_LABEL} is for class numbers."
                )
            return
        labels, top = self._values, 1 if classes == PROBABILITIES else classes - 1
        whole = classes == PROBABILITIES or labels.dtype.kind != "f"
        if not labels.size or (whole and self.all_count and labels.max() <= top):
            return
        labels = labels.astype(np.float64)
        wrong = ((labels < 0) | (labels > top) | (not whole and labels != np.floor(labels))) & (labels != IGNORED_LABEL)
        if wrong.any():
            kind = "numbers" if classes == PROBABILITIES else "class numbers, for the output's last axis,"
            raise ArgumentError(
                f"Labels must be {kind} from 0 to {top}, got {labels[wrong][0]:g}. "
                f"Correct it, or use {IGNORED_LABEL} to leave it out."
            )


def read_labels(backend: Backend, loss: Any, targets: Any) -> Labels | None:
    readable = isinstance(loss, str) and loss != "mse" and backend.is_array(targets) and backend.is_concrete(targets)
    return Labels(backend.to_numpy(targets)) if readable else None


def _refuse_cut(backend: Backend, value: Any) -> None:
    if isinstance(value, np.ndarray | np.generic | float | int):
        raise disconnected(
            "what was asked for",
            f"the objective is {arrays.describe(backend, value)}, outside {backend.name}'s autograd",
        )


def _total(backend: Backend, value: Any, role: str, example: str) -> Array:
    _refuse_cut(backend, value)
    parts = value if isinstance(value, tuple | list) and value else [value]
    if not all(map(backend.is_array, parts)):
        raise ArgumentTypeError(
            f"{role} must be an array or a flat tuple or list of arrays, got {arrays.describe(backend, value)}. "
            f"Write {example}."
        )
    total = None
    for part in parts:
        if not arrays.is_inexact(backend, part):
            continue
        if arrays.is_complex(backend, part):
            raise ArgumentTypeError(
                f"{role} must be real, got {backend.dtype(part)}. Take its real part or modulus, or pass cotangent=."
            )
        part = backend.xp.sum(part) if backend.shape(part) else part
        total = part if total is None else total + backend.cast(part, backend.dtype(total))
    if total is None:
        raise disconnected("what was asked for", f"the objective is {arrays.describe(backend, parts[0])}")
    return total


def _like_output(backend: Backend, name: str, output: Array, targets: Array) -> Array:
    if not arrays.same_shape(backend.shape(output), backend.shape(targets)):
        raise ArgumentError(
            f"loss={name!r} needs targets shaped like the output, {backend.shape(output)}, "
            f"got {backend.shape(targets)}. Reshape them: nothing is broadcast."
        )
    return backend.cast(targets, backend.dtype(output))


def _mse(backend: Backend, output: Array, targets: Array, all_count: bool) -> tuple[Array, None]:
    error = output - _like_output(backend, "mse", output, targets)
    if arrays.is_complex(backend, error):
        return backend.xp.mean(backend.xp.real(error * backend.xp.conj(error))), None
    return backend.xp.mean(error * error), None


def _binary_cross_entropy(backend: Backend, logits: Array, targets: Array, all_count: bool) -> tuple[Array, int | None]:
    xp = backend.xp
    soft = _like_output(backend, "binary_cross_entropy", logits, targets)
    # `where` in place of `abs` and `maximum`, whose conventions at 0 would change the gradient there.
    positive = xp.greater_equal(logits, xp.zeros_like(logits))
    softplus = xp.where(positive, logits, 0.0) + xp.log1p(xp.exp(xp.where(positive, -logits, logits)))
    losses = softplus - logits * soft
    return xp.mean(losses) if all_count else _masked_mean(backend, losses, targets, PROBABILITIES), PROBABILITIES


def _cross_entropy(backend: Backend, logits: Array, targets: Array, all_count: bool) -> tuple[Array, int | None]:
    xp, shape, given = backend.xp, backend.shape(logits), backend.shape(targets)
    soft = arrays.is_inexact(backend, targets) and arrays.same_shape(given, shape)
    if not shape or not (soft or arrays.same_shape(given, shape[:-1]) or (len(shape), given) == (1, (1,))):
        raise ArgumentError(
            f"loss='cross_entropy' needs labels of shape {shape[:-1]} or floating probabilities of shape {shape}, "
            f"got {arrays.describe(backend, targets)}. The classes are on the output's last axis."
        )
    classes = shape[-1]
    logits = logits if len(shape) == 2 else xp.reshape(logits, (-1, classes))
    if soft:
        scores = backend.log_softmax(logits)
        weights = xp.reshape(backend.cast(targets, backend.dtype(scores)), (-1, classes))
        absent = xp.logical_and(
            xp.equal(weights, xp.zeros_like(weights)), xp.less(scores, xp.zeros_like(scores) - 1e30)
        )
        return -xp.mean(xp.sum(weights * xp.where(absent, 0.0, scores), axis=1)), WEIGHTS  # 0 * log 0 is 0.
    labels = targets if len(given) == 1 else xp.reshape(targets, (-1,))
    losses = backend.cross_entropies(logits, labels)
    return xp.mean(losses) if all_count else _masked_mean(backend, losses, labels, classes), classes


def _masked_mean(backend: Backend, losses: Array, labels: Array, classes: int) -> Array:
    """The mean over the labels that are not left out; zero if all are."""
    xp = backend.xp
    labels = backend.cast(labels, backend.dtype(losses))
    zero = xp.zeros_like(labels)
    kept = xp.not_equal(labels, zero + IGNORED_LABEL)
    in_range = xp.equal(labels, xp.clip(labels, 0, 1 if classes == PROBABILITIES else classes - 1))
    # Inside a user's own compiled function nothing can raise, so a label out of range makes the gradient NaN.
    weights = xp.where(kept, xp.where(in_range, zero + 1, math.nan), zero)
    count = xp.maximum(xp.sum(xp.where(kept, zero + 1, zero)), 1.0)
    return xp.sum(xp.where(kept, losses, zero) * weights) / count


_NAMED: dict[str, Callable[[Backend, Array, Array, bool], tuple[Array, int | None]]] = {
    "cross_entropy": _cross_entropy,
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": _mse,
}
