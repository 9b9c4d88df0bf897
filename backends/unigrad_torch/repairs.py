"""What is changed in torch while a pass is recorded."""

import sys
import threading
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

_native_checkpoint, _native_group_norm = CheckpointFunction.apply, torch.group_norm


class repairs:
    """The backend's lock is held, so only one thread is ever inside."""

    thread: int | None = None

    def __enter__(self) -> None:
        self._outermost = repairs.thread is None
        if self._outermost:
            repairs.thread = threading.get_ident()
            CheckpointFunction.apply, torch.group_norm = _checkpoint, _group_norm
            # A compiled backward pass can run only once, and has no derivative. The stance is set when it is made.
            self._stance = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else None

    def __exit__(self, *error: object) -> None:
        if self._outermost:
            repairs.thread, torch.group_norm = None, _native_group_norm
            del CheckpointFunction.apply
            if self._stance:
                self._stance.__exit__(None, None, None)


def _checkpoint(fn: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """Reentrant checkpointing refuses `autograd.grad`; the other kind gives the same values."""
    if threading.get_ident() != repairs.thread:
        return _native_checkpoint(fn, preserve_rng_state, *args)
    return checkpoint(fn, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def _group_norm(input: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, the backward pass crashes the process for a channels-last input whose gradient is not wanted."""
    own = threading.get_ident() == repairs.thread and input.is_cpu
    return _native_group_norm(input.contiguous() if own else input, *args, **kwargs)
