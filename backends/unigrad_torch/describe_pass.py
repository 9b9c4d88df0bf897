"""A forward pass on PyTorch, seen from inside."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import optree
import torch
from torch.overrides import TorchFunctionMode

from unigrad.contract.backend import Arrays
from unigrad.contract.inspector import Inspector
from unigrad.diagnosis.flow import TO_INTEGER, Flow
from unigrad.porting.form import Layer
from unigrad_torch import private
from unigrad_torch.autograd import Substitution
from unigrad_torch.describe import describe

_LEAVING = {"item": ".item()", "tolist": ".tolist()", "numpy": "NumPy", "__array__": "NumPy"}
_LEAVING |= {"__float__": "float()", "__int__": "int()"}
_COPIES = {"data": ".data", "tensor": "torch.tensor()"}
_CASTS = ("long", "int", "short", "byte", "to", "type")


class TorchInspector(Inspector):
    libraries = ("torch", "keras")

    def describe(self, layer: Any, nest: Any) -> list[Layer]:
        return describe(layer)

    def level(self) -> Hashable:
        return private.current_level()

    def stop_gradient(self, array: Any) -> Any:
        return array.detach()

    def following(self, flow: Flow) -> Any:
        return _Follower(flow)

    @contextmanager
    def substituting(self, variables: Arrays, values: Arrays) -> Iterator[Arrays]:
        with Substitution(variables, values):
            yield values


class _Follower(TorchFunctionMode):
    def __init__(self, flow: Flow) -> None:
        super().__init__()
        self._flow = flow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        flow, full_name = self._flow, getattr(func, "__name__", "")
        name = (func.__self__.__name__ if full_name == "__get__" else full_name).strip("_")
        inputs = _tensors((args, kwargs))
        if name == "set_grad_enabled" and not args[0]:
            flow.pauses("no_grad")
        elif full_name in _LEAVING:
            flow.cuts_by(_LEAVING[full_name], inputs, leaves=True)
        result = func(*args, **(kwargs or {}))
        outputs = inputs[:1] if name == "setitem" else _tensors(result)
        if not outputs or name.endswith("_like") or name.startswith("new_"):
            return result
        floating = [y for y in outputs if y.is_floating_point() or y.is_complex()]
        if name in _COPIES:
            flow.cuts_by(_COPIES[name], inputs, outputs)
        elif not floating and name in _CASTS and outputs[0].dtype is not torch.bool:
            flow.cuts_by(TO_INTEGER, inputs[:1], outputs)
        else:
            flow.operation(name, inputs, outputs, floating, _paused_by())
        return result


def _paused_by() -> str:
    if torch.is_grad_enabled():
        return ""
    if torch.is_inference_mode_enabled():
        return "inference_mode"
    # A custom function's forward method cuts nothing. Unlike `no_grad`, it turns forward mode off too.
    return "no_grad" if private.forward_mode_enabled() else ""


def _tensors(nest: Any) -> Arrays:
    return [leaf for leaf in optree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
