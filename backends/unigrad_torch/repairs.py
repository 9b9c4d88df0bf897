"""What is changed in torch while a pass is recorded or pulled through."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from unigrad import cleanup
from unigrad_torch import private


class Repairs(cleanup.Block):
    """The backend's lock is held, so only one thread is ever inside."""

    active = False

    def __enter__(self) -> None:
        super().__enter__()
        if Repairs.active:
            return
        cleanup.patch(Repairs, "active", True)
        replace(checkpoint.CheckpointFunction, "apply", _checkpoint)
        replace(torch, "group_norm", _group_norm)
        if torch.cuda.is_initialized():
            for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
                replace(private.recurrent_kernels, name, _recurrent)
        if "torch._dynamo" in sys.modules:
            private.force_eager()  # A compiled backward pass can run only once, and has no derivative.


def replace(owner: Any, name: str, repair: Callable[..., Any]) -> None:
    """Until the block ends, this thread calls `repair(function, ...)` in place of whatever function is there now."""
    function, thread = getattr(owner, name), [threading.get_ident()]

    def repaired(*args: Any, **kwargs: Any) -> Any:
        return (functools.partial(repair, function) if threading.get_ident() in thread else function)(*args, **kwargs)

    cleanup.later(thread.clear)  # Someone may have wrapped it in turn, and kept it.
    cleanup.patch(owner, name, repaired)


def _checkpoint(native: Any, fn: Any, preserve_rng_state: bool, *args: Any) -> Any:
    """Reentrant checkpointing refuses `autograd.grad`; the other kind gives the same values."""
    return checkpoint.checkpoint(fn, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)


def keep_activations() -> None:
    """Until the block ends, a checkpointed function is a plain one."""

    def steps(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    for name in private.CHECKPOINT_STEPS:
        replace(checkpoint, name, steps)


def _group_norm(native: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """On a CPU, the backward pass crashes the process for a channels-last input whose gradient is not wanted."""
    return native(input.contiguous() if input.is_cpu else input, *args, **kwargs)


def _recurrent(native: Any, *args: Any) -> Any:
    """cuDNN keeps what the backward pass needs only in training mode."""
    dropout = 5 if isinstance(args[3], bool) else 6  # A packed sequence comes with its batch sizes.
    if args[0].is_cuda and not args[dropout + 1]:
        args = (*args[:dropout], 0.0, True, *args[dropout + 2 :])
    return native(*args)
