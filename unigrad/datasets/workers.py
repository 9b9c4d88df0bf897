"""The Ray engine. The driver reads the batches and writes the rows, so the workers need no shared disk."""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ray
from ray.util import ActorPool

from unigrad import registry
from unigrad.arguments.models import Models
from unigrad.contract.backend import Backend
from unigrad.datasets.batches import Batch, on_host
from unigrad.datasets.cluster import connect
from unigrad.datasets.job import Job, Rows, tolerance, weights, weights_checksum
from unigrad.datasets.resume import agree, is_random
from unigrad.datasets.undo import later_in_this_process
from unigrad.errors import ArgumentError, ArgumentTypeError, UnigradError

# A batch that kills its worker four times is not an accident.
_RAY_OPTIONS = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": 3}
_BATCHES_PER_WORKER = 2  # One runs while the next is sent.
_BUILD_IT = "Pass worker_model=, a function that builds the model; it gets this one's weights."


class WorkerError(UnigradError, RuntimeError):
    """Ray gave up on a worker."""


class _Parcel(NamedTuple):
    """All that a worker needs. The model stays pickled until its framework has been loaded."""

    backend: str
    pickled: bytes  # The call, its options and the model's maker, together so that closures keep their model.
    weights: dict[str, Any] | None  # For a model that the worker builds.
    checksum: str  # The weights'.


class Worker:
    def __init__(self) -> None:
        self._job: Job | None = None

    def rows(self, parcel: list[Any], batch: Batch) -> Rows:
        """The parcel's reference is in a list, so that Ray does not fetch it for every batch."""
        self._job = self._job or _unpack(ray.get(parcel[0]), batch)
        return self._job(batch)


def ray_engine(
    job: Job, models: Models, checksum: str, first: Batch, workers: int = 2,
    ray_options: Mapping[str, Any] | None = None, worker_model: Callable[[], Any] | None = None,
) -> Callable[[Iterable[Batch]], Iterator[Rows]]:  # fmt: skip
    """Its workers live until the block ends."""
    parcel, options = _pack(job, models, checksum, worker_model), _RAY_OPTIONS | dict(ray_options or {})
    connect(cpus=max(os.cpu_count() or 1, int(workers * options["num_cpus"])))
    reference = [ray.put(parcel)]
    del parcel
    actors: list[Any] = []
    later_in_this_process(lambda: list(map(ray.kill, actors)))
    actors.extend(ray.remote(Worker).options(**options).remote() for _ in range(_fitting(workers, options)))
    pool = ActorPool(actors * _BATCHES_PER_WORKER)

    def engine(batches: Iterable[Batch]) -> Iterator[Rows]:
        return _in_order(pool, lambda actor, batch: actor.rows.remote(reference, batch), iter(batches))

    _check_copy(job, first, next(engine([first])), tolerance(models))
    return engine


def _in_order(pool: Any, submit: Callable[[Any, Batch], Any], batches: Iterator[Batch]) -> Iterator[Rows]:
    """`ActorPool.map` would read all the batches at once."""
    failure = None
    while True:
        while pool.has_free() and failure is None:
            try:
                pool.submit(submit, next(batches))
            except StopIteration:
                break
            except Exception as error:
                failure = error  # The batches before it are worth finishing.
        if not pool.has_next():
            break
        try:
            rows = pool.get_next()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise WorkerError(
                f"Ray gave up on a worker: {error}\nIf it ran out of memory, use fewer workers or a smaller chunk_size."
            ) from error
        yield rows
    if failure is not None:
        raise failure


def _fitting(workers: int, options: Mapping[str, Any]) -> int:
    """An actor that does not fit would wait for ever."""
    needs = {"CPU": options["num_cpus"], "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    available = ray.cluster_resources()
    for resource, need in (needs | (options.get("resources") or {})).items():
        if need and not (workers := min(workers, int(available.get(resource, 0) / need))):
            raise ArgumentError(
                f"Each worker asks for {need} {resource}, but the Ray cluster has {available.get(resource, 0):g}. "
                "Change ray_options, or add nodes first."
            )
    return workers


def _pickled(backend: Backend, nest: Any) -> bytes:
    class Pickler(ray.cloudpickle.CloudPickler):
        def reducer_override(self, value: Any) -> Any:
            reduced = (registry.guest_of(value) or backend).reduce(value)
            return super().reducer_override(value) if reduced is NotImplemented else reduced

    Pickler(file := io.BytesIO()).dump(nest)
    return file.getvalue()


def _pack(job: Job, models: Models, checksum: str, worker_model: Callable[[], Any] | None) -> _Parcel:
    try:
        pickled = _pickled(models.backend, (job.op, job.options, worker_model or job.model))
    except Exception as error:
        raise ArgumentTypeError(
            f"Ray's workers need the model and the loss pickled, but that fails: {error!r:.300}. {_BUILD_IT}"
        ) from error
    values = on_host(weights(models)) if worker_model else None
    return _Parcel(models.backend.name, pickled, values, checksum)


def _unpack(parcel: _Parcel, batch: Batch) -> Job:
    backend = registry.get(parcel.backend)
    try:
        op, options, model = pickle.loads(parcel.pickled)
    except Exception as error:
        raise ArgumentTypeError(
            f"Ray's workers must unpickle the model and the loss, but that fails: {error!r:.300}. {_BUILD_IT}"
        ) from error
    if parcel.weights is not None:
        models = Job(op, model(), options).models(batch)
        own = weights(models)
        shapes = {name: backend.shape(x) for name, x in own.items()}
        if differing := shapes.items() ^ {name: x.shape for name, x in parcel.weights.items()}.items():
            raise ArgumentError(f"worker_model must build the same model, but only one of them has {min(differing)}.")
        with backend.scope(False):
            values = {name: backend.from_numpy(parcel.weights[name], backend.dtype(x), x) for name, x in own.items()}
            model = models.write({models.positions[name]: value for name, value in values.items()})
    job = Job(op, model, options)
    if weights_checksum(job.models(batch)) != parcel.checksum:
        raise ArgumentError(f"A worker's model must have the same weights and dtypes, but it has not. {_BUILD_IT}")
    return job


def _check_copy(job: Job, batch: Batch, theirs: Rows, tolerance: float) -> None:
    """Equal weights do not show that a copy computes the same: it may read other global state, for one."""
    own = job(batch).values
    if not agree(own, theirs.values, tolerance) and not is_random(own, job(batch).values, tolerance):
        raise ArgumentError(
            "A worker must have the same model, but the first batch comes out differently there. Pass a "
            "worker_model= that builds the same layers in the same mode, and a loss that does not close over the model."
        )
