"""A progress bar, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def progress_bar(title: str, batches: Any, done: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each batch."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich import console, progress  # Slow to import.

    try:
        total = len(batches)
    except TypeError:
        total = None
    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), "batches"
    terminal = console.Console(stderr=True)
    with progress.Progress(*columns, progress.TimeRemainingColumn(), console=terminal, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.advance(task)
