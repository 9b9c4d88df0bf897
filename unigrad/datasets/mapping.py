"""`map_dataset` and its argument checks. Importing this file needs no extra."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from unigrad import cleanup, registry
from unigrad.calls.gram import grad_gram
from unigrad.calls.jacobian import jacobian
from unigrad.calls.per_sample import per_sample_grad, per_sample_norm
from unigrad.calls.projection import projected_grad
from unigrad.errors import ArgumentError, ArgumentTypeError, MissingFrameworkError, check_choice

_CALLS = (per_sample_norm, projected_grad, per_sample_grad, grad_gram, jacobian)


@cleanup.protected
def map_dataset(
    op: Callable[..., Any],
    model: Any,
    batches: Iterable[Any],
    *,
    out: Any,
    engine: str = "local",
    workers: int | None = None,
    ray_options: Mapping[str, Any] | None = None,
    worker_model: Callable[[], Any] | None = None,
    **options: Any,
) -> Any:
    """`op(model, inputs, targets, **options)` for each `(inputs, targets)` of `batches`, written to the folder `out`.

    Returns all rows in order, as a read-only Zarr array. The same call resumes a run that was interrupted.
    With `engine="ray"`, up to `workers` actors (2 by default) with the given `ray_options` each load a copy of
    the model, or give its weights to the one that `worker_model()` builds.
    """
    check_choice("engine", engine, ("local", "ray"))
    given = {"workers": workers, "ray_options": ray_options, "worker_model": worker_model}
    cluster = {name: value for name, value in given.items() if value is not None}
    if engine == "local" and cluster:
        raise ArgumentError(f"{next(iter(cluster))}= is for engine='ray', but the engine is 'local'. Leave it out.")
    if workers is not None and (isinstance(workers, bool) or not isinstance(workers, int | np.integer) or workers < 1):
        raise ArgumentError(f"workers must be a positive integer, got {workers!r}.")
    _check_call(op, options)
    _check_batches(batches)
    _require("dataset" if engine == "local" else "ray")

    from unigrad.datasets.job import Job
    from unigrad.datasets.run import run

    return run(Job(op, model, options), batches, out, cluster if engine == "ray" else None)


def _check_call(op: Any, options: dict[str, Any]) -> None:
    if not any(op is call for call in _CALLS):
        raise ArgumentTypeError(
            f"map_dataset takes a call with one row for each sample, got {getattr(op, '__name__', op)!r}. Pass "
            "ug.per_sample_norm, ug.projected_grad, ug.per_sample_grad, ug.grad_gram with other=, "
            "or for gradients at the inputs ug.jacobian with batched=True."
        )
    if op is grad_gram and options.get("other") is None:
        raise ArgumentError("grad_gram gives one row for each sample only with other=, and none was given.")
    if op is jacobian and not options.get("batched"):
        raise ArgumentError("jacobian gives one row for each sample only with batched=True. Pass that.")
    if op is projected_grad and "dim" not in options:
        raise ArgumentTypeError("projected_grad needs dim=, the length of each row, and none was given.")
    for name in ("with_value", "update_state", "create_graph"):
        if options.get(name):
            raise ArgumentError(f"map_dataset only stores rows, so it cannot honour {name}=True. Leave it out.")


def _check_batches(batches: Any) -> None:
    owner = registry.owner(batches)
    is_array = isinstance(batches, np.ndarray) or (owner and registry.get(owner).is_array(batches))
    is_iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    if is_array or not is_iterable or isinstance(batches, str | Mapping):
        raise ArgumentTypeError(
            f"batches must be a loader or an iterable of (inputs, targets), got a {type(batches).__name__}. "
            "For a single batch, pass [(inputs, targets)]."
        )


def _require(extra: str) -> None:
    for package in ("zarr", "filelock", "google_crc32c", *(["ray"] if extra == "ray" else [])):
        if importlib.util.find_spec(package) is None:
            raise MissingFrameworkError(
                f"map_dataset needs {package}, which is not installed. Run in the checkout: pip install '.[{extra}]'"
            )
