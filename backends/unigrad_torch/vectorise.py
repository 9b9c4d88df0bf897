"""The forward pass under `torch.func.vmap`. Autograd records the whole batch beneath it, for an ordinary backward."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from unigrad.contract.backend import Arrays
from unigrad.errors import Defeated, Diverged
from unigrad_torch import private, settings, unfused
from unigrad_torch.layout import ChannelsLast
from unigrad_torch.repairs import Repairs

_READS = (torch.Tensor.__bool__, torch.Tensor.item, torch.Tensor.__int__, torch.Tensor.__index__)
# Under `vmap` these would tell of a tensor without a history.
_HISTORY = (torch.Tensor.requires_grad.__get__, torch.Tensor.is_leaf.__get__, torch.Tensor.grad_fn.__get__)


class Vectorised(TorchFunctionMode):
    """Adds what `vmap` lacks: reading a value that all samples agree on, and rules for fused operators."""

    level: int
    size: int
    _error: Exception | None = None

    def run(self, fn: Callable[[Arrays], Any], batch: Arrays) -> Any:
        def one(*row: Any) -> Any:
            self.level = private.current_level() or 0
            with self:
                return fn(list(row))

        self.size, self.layout = len(batch[0]), ChannelsLast(self.whole)
        with Repairs():
            settings.quiet_vmap()
            private.refuse_saved_tensor_hooks("checkpointing would run layers again after vmap has ended")
            results = torch.func.vmap(one, randomness="different")(*batch)
        if self._error:  # The model has caught it and gone another way, which a plain call may not.
            raise self._error
        self.layout.check()
        return results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(func, args, kwargs or {})

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._apply(func, args, kwargs)
        except (Defeated, RuntimeError) as error:
            self._error = error
            raise

    def _apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _READS and self.is_batched(args[0]):
            values = self.whole(args[0])
            changes = (values[1:] != values[:-1]).flatten()
            if changes.any():
                raise Diverged((changes.nonzero().flatten() + 1).tolist())
            return func(values[0])
        if func in _HISTORY and self.is_batched(args[0]):
            answer = func(private.unbatched(args[0], self.level)[0])
            if not isinstance(answer, bool | None):
                raise Defeated("the model reads a node of the graph, which all samples would share")
            return answer
        if func is torch.nn.functional.scaled_dot_product_attention and self.at_top():
            return self._attention(*args, **kwargs)
        if args and self.layout.handles(func):
            return self.layout.view(func, *args, **kwargs)
        if func in unfused.REPAIRED:
            return unfused.REPAIRED[func](*args, **kwargs)
        if func in unfused.UNFUSED:
            with self:
                return unfused.UNFUSED[func](*args, **kwargs)
        return func(*args, **kwargs)

    def at_top(self) -> bool:
        """Whether no other transform has begun within this one."""
        return private.current_level() == self.level

    def is_batched(self, tensor: Any) -> bool:
        return torch.is_tensor(tensor) and private.unbatched(tensor, self.level)[1] is not None

    def whole(self, tensor: Any) -> Any:
        """All samples' values of a tensor, on axis 0."""
        values, axis = private.unbatched(tensor, self.level)
        if axis is None:
            return values.expand(self.size, *values.shape)
        return values.movedim(axis, 0) if axis else values

    def _attention(self, query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        attend, lead = torch.nn.functional.scaled_dot_product_attention, query.shape[:-3]
        if query.ndim < 3 or key.shape[:-3] != lead or value.shape[:-3] != lead or key.ndim != query.ndim:
            return attend(query, key, value, attn_mask, *args, **kwargs)

        def folded(tensor: Any) -> Any:
            return self.whole(tensor).reshape(self.size * math.prod(lead), *tensor.shape[-3:])

        if attn_mask is not None and (attn_mask.ndim > 2 or self.is_batched(attn_mask)):
            attn_mask = folded(attn_mask.expand(*lead, *(1, 1, 1, *attn_mask.shape)[-3:]))
        result = attend(folded(query), folded(key), folded(value), attn_mask, *args, **kwargs)
        return private.batched(result.reshape(self.size, *lead, *result.shape[1:]), self.level)
