"""Every private torch name that the backend uses, each for something that has no public form."""

import types
from typing import Any

import torch
from torch._C import _functorch
from torch.utils import _python_dispatch, checkpoint

from unigrad import cleanup

BatchNorm = torch.nn.modules.batchnorm._BatchNorm  # The base of every batch normalisation.
transforms_active = torch._C._are_functorch_transforms_active
below_autograd = torch._C._AutoDispatchBelowAutograd  # Records nothing, yet kernels still see gradient mode on.
forward_mode_enabled = torch._C._is_fwd_grad_enabled
next_node_number = torch.autograd._get_sequence_nr
recurrent_kernels = torch._VF  # Where `torch.nn` looks `lstm` and its like up.
weight_norm = torch._weight_norm
# The generator in `torch.utils.checkpoint` that runs before and after a function. Its name has grown in later releases.
CHECKPOINT_STEPS = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator")]

# Contexts that are written in C++, so that no interrupt can come between their change and the block.
without_autocast = torch._C._DisableAutocast
inference_mode = torch._C._InferenceMode
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
no_transforms = torch._C._DisableFuncTorch


# A model's own dictionaries: assigning through `setattr` would refuse a tensor that is no `Parameter`.
def own_parameters(module: Any) -> Any:
    return module._parameters


def own_buffers(module: Any) -> Any:
    return module._buffers


def own_children(module: Any) -> Any:
    return module._modules


def compiled_original(module: Any) -> Any:
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (TorchScript has no get)


def has_backward_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks)


def hook_forward(module: Any, hook: Any, before: bool = False) -> None:
    """Until the block ends."""
    hooks = module._forward_pre_hooks if before else module._forward_hooks
    cleanup.later(hooks.pop, id(hook), None)
    hooks[id(hook)] = hook


def version(tensor: Any) -> int:
    return tensor._version


def view_base(tensor: Any) -> Any:
    return tensor._base


def schema(operator: Any) -> Any:
    """An operator's signature, or `None` for any other function."""
    return getattr(operator, "_schema", None)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of an operator writes to."""
    if not operator._schema.is_mutable:
        return []
    formal = operator._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in formal if argument.alias_info and argument.alias_info.is_write]
    return [x for own in written for x in (own if isinstance(own, list | tuple) else [own]) if x is not None]


def node_number(node: Any) -> int:
    return node._sequence_nr()


# Under `vmap`, the tensor that holds all samples.
def current_level() -> int | None:
    return _functorch.maybe_current_level()


def unbatched(tensor: Any, level: int) -> tuple[Any, int | None]:
    return _functorch._unwrap_batched(tensor, level)


def batched(tensor: Any, level: int) -> Any:
    return _functorch._add_batch_dim(tensor, 0, level)


# Copy-on-write memory.
lazy_clone = torch._lazy_clone
shares_lazily = torch._C._is_cow_tensor
is_transformed = _functorch.is_functorch_wrapped_tensor


def storage_id(tensor: Any) -> int | None:
    return torch._C._storage_id(tensor) if tensor.layout is torch.strided else None


def swap_memory(a: Any, b: Any) -> bool:
    """Of two storages. False where torch is too old for that."""
    if can := hasattr(a, "_swap_data_ptr_"):
        a._swap_data_ptr_(b)
    return can


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Sees each operator beneath autograd. Unlike its base, it neither imports Dynamo nor sets global flags."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class Shell(torch.Tensor):
    """A tensor like another in all but its memory, of which it has none."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like: Any) -> Any:
        self = cls._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=like.device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)
        torch._C._set_conj(self, like.is_conj())
        torch._C._set_neg(self, like.is_neg())
        return self


def mode_depths() -> tuple[int, int, int]:
    """How many function modes, dispatch modes and `torch.func` transforms this thread is in."""
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), current_level() or 0


def leave_modes(functions: int, dispatches: int, transforms: int) -> None:
    while torch._C._len_torch_function_stack() > functions:
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack() > dispatches:
        torch._C._pop_torch_dispatch_stack(None)
    if (current_level() or 0) > transforms:
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)


def refuse_saved_tensor_hooks(message: str) -> None:
    """Until the block ends."""
    hooks = torch._C._autograd
    if hooks._saved_tensors_hooks_get_disabled_error_message() is None:
        cleanup.later(hooks._saved_tensors_hooks_enable)
        hooks._saved_tensors_hooks_disable(message)


def force_eager() -> None:
    """`torch.compiler.set_stance("force_eager")`, until the block ends."""
    frames = torch._dynamo.eval_frame
    cleanup.later(frames._set_stance, frames._stance)
    torch.compiler.set_stance("force_eager")


def seen_within(function: Any) -> Any:
    """A `torch.nn.functional` function that shows a mode its operations, in place of handing itself to the mode."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *arguments: False)
    return types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def outside_dynamo(call: Any) -> Any:
    """Dynamo may be tracing this frame, or may have given up on it and be waiting for the next."""
    if torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None:
        return torch.compiler.disable(call)
    return call
