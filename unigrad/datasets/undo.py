"""Cleanup of what a forked process shares with its parent."""

import os
from collections.abc import Callable
from typing import Any

from unigrad import cleanup


def later_in_this_process(undo: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """`cleanup.later`, but a forked process leaves the parent's lock, loader and cluster alone."""
    process = os.getpid()
    cleanup.later(lambda: os.getpid() == process and undo(*args, **kwargs))
