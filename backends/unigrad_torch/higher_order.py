"""What it takes for a backward pass to be rightly differentiated again."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from unigrad import cleanup
from unigrad.errors import UnsupportedError
from unigrad_torch import normalisations, private, repairs

# Their higher derivatives take the saved statistics for constants.
_UNFUSED: dict[Any, Callable[..., Any]] = {
    torch.layer_norm: normalisations.layer_norm,
    torch.rms_norm: normalisations.rms_norm,
    torch.group_norm: normalisations.group_norm,
    torch.batch_norm: normalisations.batch_norm,
    torch.instance_norm: normalisations.instance_norm,
    private.weight_norm: normalisations.weight_norm,
}
_FRONTS = {
    front: private.seen_within(front)
    for front in (F.layer_norm, F.rms_norm, F.group_norm, F.batch_norm, F.instance_norm)
}
# Their nodes, where they were called out of sight.
_UNSOUND = re.compile(r"WeightNormInterfaceBackward|\w*(Layer|Batch)NormBackwardBackward")
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_ATTENTION = {"flash": False, "mem_efficient": False, "cudnn": False, "math": True}


class _Unfusing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FRONTS:
            with self:
                return _FRONTS[func](*args, **kwargs)
        if func in _UNFUSED:
            with torch.no_grad():  # It checks the arguments, moves the running statistics and settles the dtype.
                dtype = func(*args, **kwargs).dtype
            return _UNFUSED[func](*args, **kwargs).to(dtype)
        if func is F.embedding and kwargs.get("scale_grad_by_freq"):
            return _scaled_by_frequency(*args, **kwargs)
        if func is getattr(F, "linear_cross_entropy", None):  # In chunks, it saves its gradient as a constant.
            kwargs = kwargs | {"options": None}
        if func in _RECURRENT and args[0].is_cuda:  # cuDNN has no second derivative.
            with cleanup.Block():
                cleanup.later(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _scaled_by_frequency(input: Any, weight: Any, **options: Any) -> Any:
    """The derivative of the native backward pass leaves the scale out."""
    rows = F.embedding(input, weight, **options | {"scale_grad_by_freq": False})
    counts = input.new_zeros(len(weight)).index_add(0, input.flatten(), torch.ones_like(input).flatten())
    return rows.detach() + (rows - rows.detach()) / counts[input].unsqueeze(-1)


def twice_differentiable() -> None:
    """Until the block ends, operators are recorded in forms that have sound derivatives of any order."""
    # A graph that is differentiated again keeps the activations anyway, and recomputing would go past the mode.
    repairs.keep_activations()
    for kernel, wanted in _ATTENTION.items():
        enable = getattr(torch.backends.cuda, f"enable_{kernel}_sdp")
        cleanup.later(enable, getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")())
        enable(wanted)
    cleanup.later(private.leave_modes, *private.mode_depths())
    _Unfusing().__enter__()


def checked(nodes: Iterable[Any]) -> contextlib.ExitStack:
    """For a backward pass through these nodes that is itself recorded."""
    with contextlib.ExitStack() as stack:
        for node in nodes:
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                stack.enter_context(node.register_prehook(_make_recorded))
                stack.enter_context(node.register_hook(_require_recorded(node.name())))
            elif _UNSOUND.match(node.name()):
                raise UnsupportedError(
                    f"torch's derivative of {node.name()} is wrong, and its operator was called where it cannot be "
                    "replaced, as in TorchScript. Pass the model as it was before scripting."
                )
        return stack.pop_all()


def _make_recorded(cotangents: Sequence[Any]) -> tuple[Any, ...]:
    """So that a backward rule which is differentiable shows it in its results."""
    if private.transforms_active():
        return tuple(cotangents)
    return tuple(c if c is None or c.requires_grad else c.detach().requires_grad_() for c in cotangents)


def _require_recorded(name: str) -> Callable[[Sequence[Any], Sequence[Any]], None]:
    """torch takes a backward rule that it could not record for a constant, and returns a wrong second derivative."""

    def check(results: Sequence[Any], cotangents: Sequence[Any]) -> None:
        present = [result for result in results if result is not None]
        lost = any(c is not None and c.requires_grad for c in cotangents) and not any(r.requires_grad for r in present)
        if present and (lost or any(type(result.grad_fn).__name__ == "Error" for result in present)):
            raise UnsupportedError(
                f"torch has no second derivative for {name}: its backward rule is not differentiable. "
                "Write that rule with torch operations, without once_differentiable."
            )

    return check
