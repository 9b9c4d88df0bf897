"""One run of `map_dataset`: claim the folder, resume, and store what the engine computes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unigrad.datasets import resume
from unigrad.datasets.batches import Batch, read, type_name
from unigrad.datasets.fingerprint import fingerprint
from unigrad.datasets.job import Job, Rows, tolerance
from unigrad.datasets.progress import progress_bar
from unigrad.datasets.store import StorageError, Store, claim
from unigrad.datasets.undo import later_in_this_process
from unigrad.errors import ArgumentError

# The rows of each batch, in order.
Engine = Callable[[Iterable[Batch]], Iterator[Rows]]


def run(job: Job, batches: Iterable[Any], out: Any, cluster: dict[str, Any] | None) -> Any:
    """What it holds or starts is given up as `map_dataset` ends."""
    store = claim(out)
    # A folder from before the fingerprints has checksums that know an object by its type alone.
    rest = read(batches, type_name if store.saved.batches and "fingerprints" not in store.record else fingerprint)
    later_in_this_process(rest.close)
    first = next(rest, None)
    if first is None:
        raise ArgumentError("batches must yield at least one batch, but it is empty. A generator serves only once.")
    models = job.models(first)
    description = job.settle(models)
    identity = {"signature": job.signature(models), "fingerprints": job.fingerprints()}
    if store.record:
        resume.check_job(store, description)
    if not store.saved.batches:
        store.record |= {"job": description, **identity}

    engine: Engine = lambda batches: map(job, batches)  # noqa: E731
    if cluster is not None:
        from unigrad.datasets.workers import ray_engine

        engine = ray_engine(job, models, description["weights"], first, **cluster)
    remaining = itertools.chain([first], rest)
    if store.saved.batches:
        resume.skip_finished(store, remaining, lambda batch: next(engine([batch])), identity, tolerance(models))
    _fill(store, engine(remaining), progress_bar(job.op.__name__, batches, store.saved.batches))
    return store.open()


def _fill(store: Store, results: Iterator[Rows], advance: Callable[[], None]) -> None:
    index = store.saved.batches
    try:
        try:
            for rows in results:
                store.append(rows)
                index += 1
                advance()
        except BaseException as error:
            if not isinstance(error, StorageError):
                store.save()
            raise
        store.save(complete=True)
    except BaseException as error:
        # A note, so that the model's or the loader's own exception keeps its type.
        error.add_note(
            f"map_dataset stopped at batch {index} (counting from 0). {store.path} keeps {store.saved.rows} "
            "finished rows, and the same call goes on from there."
        )
        raise
