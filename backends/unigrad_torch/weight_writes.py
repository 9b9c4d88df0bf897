"""Modules that write to their weights as they run. Copying every weight on each call would be too slow."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

from torch.nn.parameter import is_lazy

from unigrad_torch import private


def may_write(module: Any) -> bool:
    suspect = (
        vars(module).get("max_norm") is not None
        or _method_evades_autograd(module.__class__, "forward")
        or any(map(_hook_evades_autograd, private.forward_hooks(module)))
    )
    return suspect and next(module.parameters(), None) is not None


def keep(module: Any, stack: ExitStack) -> None:
    """Put the module's weights back when `stack` closes."""
    for weight in module.parameters():
        if not is_lazy(weight):
            stack.callback(_restore, weight, weight.data, weight.detach().clone())


def _restore(weight: Any, memory: Any, values: Any) -> None:
    weight.data = memory.copy_(values)


def _hook_evades_autograd(hook: Any) -> bool:
    if isinstance(hook, functools.partial):
        return _hook_evades_autograd(hook.func)
    if inspect.isfunction(hook):
        return _evades_autograd(_names(hook))
    owner: Any = getattr(hook, "__self__", hook)
    return _method_evades_autograd(owner.__class__, getattr(hook, "__name__", "__call__"))


@functools.lru_cache(maxsize=512)
def _method_evades_autograd(kind: Any, method: str) -> bool:
    """The methods that it names count too."""
    names: set[str] = set()
    pending = [method]
    while pending:
        found = _names(inspect.getattr_static(kind, pending.pop(), None)) - names
        names |= found
        pending += found
    return _evades_autograd(names)


def _evades_autograd(names: set[str]) -> bool:
    """These are the ways around autograd's refusal to write to a weight."""
    return not names.isdisjoint(("data", "no_grad"))


def _names(function: Any) -> set[str]:
    if not inspect.isfunction(function) or str(function.__module__).startswith("torch.nn."):
        return set()
    decorator = {"no_grad"} if private.is_context_decorator(function) else set()
    return decorator.union(getattr(inspect.unwrap(function), "__code__", function.__code__).co_names)
