"""torch's global and per-thread settings, as a call needs them, and as it leaves them."""

import re
import warnings
from typing import Any

import torch

from unigrad import cleanup
from unigrad_torch import private

_lock = cleanup.Lock()  # Calls swap a model's buffers and modes in place.
_MATMULS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
_FALLBACK_WARNING = ("ignore", re.compile("There is a performance drop"), UserWarning, None, 0)


class Scope(cleanup.Block):
    """Around a whole call. It also leaves any of torch's own contexts that an interrupt has left half open."""

    def __enter__(self) -> None:
        super().__enter__()
        _lock.hold()
        threads = torch.autograd.is_multithreading_enabled()
        cleanup.later(_restore, torch.is_grad_enabled(), threads, private.mode_depths())
        # A device's backward pass would run on another thread, without this one's lock and node numbers.
        torch.autograd.set_multithreading_enabled(False)
        if torch.is_inference_mode_enabled():
            outside = private.inference_mode(False)
            cleanup.later(outside.__exit__, None, None, None)
            outside.__enter__()


def _restore(grad_enabled: bool, threads: bool, depths: tuple[int, int, int]) -> None:
    if private.mode_depths() != depths:
        private.leave_modes(*depths)
    if torch.is_grad_enabled() != grad_enabled:
        torch.set_grad_enabled(grad_enabled)
    torch.autograd.set_multithreading_enabled(threads)


def quiet_vmap() -> None:
    """Until the block ends, without the warning that an operator has no batching rule and is looped over."""
    filters: Any = warnings.filters
    if _FALLBACK_WARNING not in filters[:1]:
        cleanup.later(lambda: _FALLBACK_WARNING in filters and filters.remove(_FALLBACK_WARNING))
        filters.insert(0, _FALLBACK_WARNING)


def reduced_matmuls() -> list[Any]:
    """The backends that multiply float32 matrices in TF32 or bfloat16."""
    return [matmul for matmul in _MATMULS if matmul.fp32_precision not in ("none", "ieee")]


class FullPrecision(cleanup.Block):
    def __enter__(self) -> None:
        super().__enter__()
        for matmul in reduced_matmuls():
            cleanup.later(_set_precision, matmul, matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        guard = private.without_autocast()
        cleanup.later(guard.__exit__, None, None, None)
        guard.__enter__()


def _set_precision(matmul: Any, precision: str) -> None:
    matmul.fp32_precision = "none"  # It may have been inherited from the setting for all operators.
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision
