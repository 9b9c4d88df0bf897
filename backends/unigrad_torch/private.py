"""Every private torch name that the backend uses, each for something that has no public form."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch._C import _functorch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # The base of every batch normalisation.
transforms_active = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd  # Records nothing, yet kernels still see gradient mode on.
next_node_number = torch.autograd._get_sequence_nr


# A model's own dictionaries: assigning through `setattr` would refuse a tensor that is no `Parameter`.
def own_parameters(module: Any) -> Any:
    return module._parameters


def own_buffers(module: Any) -> Any:
    return module._buffers


def own_children(module: Any) -> Any:
    return module._modules


def compiled_original(module: Any) -> Any:
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (TorchScript has no get)


def has_backward_hooks(holder: Any) -> bool:
    return bool(holder._backward_hooks or getattr(holder, "_backward_pre_hooks", None))


def version(tensor: Any) -> int:
    return tensor._version


def view_base(tensor: Any) -> Any:
    return tensor._base


def node_number(node: Any) -> int:
    return node._sequence_nr()


# Under `vmap`, the tensor that holds all samples.
def current_level() -> int | None:
    return _functorch.maybe_current_level()


def unbatched(tensor: Any, level: int) -> tuple[Any, int | None]:
    return _functorch._unwrap_batched(tensor, level)


def batched(tensor: Any, level: int) -> Any:
    return _functorch._add_batch_dim(tensor, 0, level)


@contextlib.contextmanager
def quiet_vmap() -> Iterator[None]:
    """Without the warning that an operator has no batching rule and is looped over."""
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)


class modern_checkpoints:
    """Reentrant checkpointing refuses `autograd.grad`, so this thread gets the other kind."""

    def __enter__(self) -> None:
        function = torch.utils.checkpoint.CheckpointFunction
        self._outer = "apply" not in vars(function)
        if self._outer:
            native, thread = function.apply, threading.get_ident()

            def apply(fn: Any, preserve_rng_state: bool, *args: Any) -> Any:
                if threading.get_ident() != thread:
                    return native(fn, preserve_rng_state, *args)
                return torch.utils.checkpoint.checkpoint(
                    fn, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
                )

            function.apply = apply

    def __exit__(self, *error: object) -> None:
        if self._outer:
            del torch.utils.checkpoint.CheckpointFunction.apply
