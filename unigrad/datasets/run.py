"""One run of `map_dataset`: claim the folder, resume, and store what the engine computes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from unigrad.datasets import resume
from unigrad.datasets.batches import Batch, read
from unigrad.datasets.job import Job, Rows, tolerance
from unigrad.datasets.progress import progress_bar
from unigrad.datasets.store import StorageError, Store, claimed
from unigrad.errors import ArgumentError

# The rows of each batch, in order.
Engine = Callable[[Iterable[Batch]], Iterator[Rows]]


def run(job: Job, batches: Iterable[Any], out: Any, cluster: dict[str, Any] | None) -> Any:
    with claimed(out) as store, closing(read(batches)) as rest, ExitStack() as stack:
        first = next(rest, None)
        if first is None:
            raise ArgumentError("batches must yield at least one batch, but it is empty. A generator serves only once.")
        models = job.models(first)
        description, signature = job.settle(models), job.signature(models)
        if store.record:
            resume.check_job(store, description)
        else:
            store.record = {"job": description, "signature": signature}

        engine: Engine = lambda batches: map(job, batches)  # noqa: E731
        if cluster is not None:
            from unigrad.datasets.workers import ray_engine

            engine = stack.enter_context(ray_engine(job, models, description["weights"], first, **cluster))
        remaining = itertools.chain([first], rest)
        if store.saved.batches:
            resume.skip_finished(store, remaining, lambda batch: next(engine([batch])), signature, tolerance(models))
        advance = stack.enter_context(progress_bar(job.op.__name__, batches, store.saved.batches))
        _fill(store, engine(remaining), advance)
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
