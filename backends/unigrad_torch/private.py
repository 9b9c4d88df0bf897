"""Every private torch name that the backend uses, each for something that has no public form."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._C import _functorch

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # The base of every batch normalisation.
transforms_active = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd  # Records nothing, yet kernels still see gradient mode on.
forward_mode_enabled = torch._C._is_fwd_grad_enabled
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


def forward_hooks(module: Any) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_context_decorator(function: Any) -> bool:
    """Whether it is the wrapper that `@torch.no_grad()` and its like make."""
    return "ctx_factory" in function.__code__.co_freevars


def version(tensor: Any) -> int:
    return tensor._version


def view_base(tensor: Any) -> Any:
    return tensor._base


def schema(node: Any) -> Any:
    """The signature of a traced node's operator, or `None` for any other node."""
    return getattr(node.target, "_schema", None)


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


def seen_within(function: Any) -> Any:
    """A `torch.nn.functional` function that shows a mode its operations, in place of handing itself to the mode."""
    scope = function.__globals__ | {"has_torch_function": lambda arguments: False}
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def outside_dynamo(call: Any) -> Any:
    """Dynamo may be tracing this frame, or may have given up on it and be waiting for the next."""
    if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return torch.compiler.disable(call)
    return call
