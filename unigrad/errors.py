"""The errors. Each gives the rule, the value received and the fix."""

import difflib
import logging
from collections.abc import Iterable

log = logging.getLogger("unigrad")  # At DEBUG level it tells why a fast path was given up.


class UnigradError(Exception):
    """The base of every error that unigrad raises."""


class ArgumentError(UnigradError, ValueError):
    """An argument has a value that the call cannot use."""


class ArgumentTypeError(UnigradError, TypeError):
    """An argument is of a kind that the call cannot use."""


class MissingNameError(ArgumentError, KeyError):
    """A `Grads` has no entry of that name."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class DisconnectedError(UnigradError, ValueError):
    """No differentiable path leads from what was asked for to the objective."""


class UnsupportedError(UnigradError, NotImplementedError):
    """The framework lacks an operator or a feature."""


class MissingFrameworkError(UnigradError, ImportError):
    """A framework or an extra is not installed."""


class TooLargeError(UnigradError, MemoryError, ValueError):
    """The result cannot fit in memory."""


class NotFiniteError(UnigradError, ValueError):
    """A sample's gradient is NaN or infinite where the call has to bound it."""


class BatchStatisticsError(ArgumentError):
    """A per-sample call met a layer that mixes the samples of a batch."""


class Defeated(Exception):
    """A fast path cannot run this model. The core catches it and takes a slower one."""


class Diverged(Defeated):
    """The samples take different branches. Those between two `cuts` agree, and can be vectorised together."""

    def __init__(self, cuts: list[int]) -> None:
        super().__init__("the model branches on a value that differs between samples")
        self.cuts = cuts


def batch_statistics(layer: str) -> BatchStatisticsError:
    return BatchStatisticsError(
        f"Per-sample results need independent samples, but layer {layer!r} is using batch statistics. "
        "Pass training=False to use its running statistics, put that layer in inference mode, "
        "or replace it with group or layer normalisation."
    )


def disconnected(asked: str, cause: str = "", fix: str = "") -> DisconnectedError:
    fix = fix or "Remove the cut or ask for something else; ug.explain shows the way that the gradient takes."
    cause = cause or (
        "no_grad, detach, stop_gradient, argmax, a trip through NumPy or an integer value cuts the path, "
        "or the model does not use it"
    )
    return DisconnectedError(f"The objective must depend on {asked}, but no gradient arrives there: {cause}. {fix}")


def no_match(what: str, wanted: str, names: Iterable[str]) -> ArgumentError:
    nearest = difflib.get_close_matches(wanted, list(names), n=5, cutoff=0)
    fix = f"The nearest names are {', '.join(map(repr, nearest))}." if nearest else "The model has none."
    return ArgumentError(f"No {what} matches {wanted!r}. {fix}")


def check_choice(argument: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        raise ArgumentError(f"{argument} must be one of {', '.join(map(repr, choices))}, got {value!r}.")
