"""A progress bar, on a terminal only."""

import sys
from collections.abc import Callable
from typing import Any

from unigrad.datasets.undo import later_in_this_process


def progress_bar(title: str, batches: Any, done: int) -> Callable[[], None]:
    """Gives the function to call after each batch. The bar stays until the block ends."""
    if not (sys.stderr and sys.stderr.isatty()):
        return lambda: None
    from rich import console, progress  # Slow to import.

    try:
        total = len(batches)
    except TypeError:
        total = None
    columns = "{task.description}", progress.BarColumn(), progress.MofNCompleteColumn(), "batches"
    terminal = console.Console(stderr=True)
    bar = progress.Progress(*columns, progress.TimeRemainingColumn(), console=terminal, redirect_stdout=False)
    later_in_this_process(bar.stop)
    bar.start()
    task = bar.add_task(title, total=total, completed=done)
    return lambda: bar.advance(task)
