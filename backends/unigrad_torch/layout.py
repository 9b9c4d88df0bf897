"""Channels-last images, which on a CPU spare each convolution two transposes and make pooling several times faster."""

from collections.abc import Callable
from typing import Any

import torch

from unigrad.errors import Defeated
from unigrad_torch import private

_VIEWS = (torch.Tensor.view, torch.Tensor.reshape, torch.Tensor.flatten, torch.reshape, torch.flatten)
_BY_STRIDES = (torch.as_strided, torch.Tensor.as_strided, torch.Tensor.as_strided_)


class ChannelsLast:
    """For one pass. `stored` gives the tensor that holds a model's tensor's values."""

    def __init__(self, stored: Callable[[Any], Any] = lambda tensor: tensor) -> None:
        self._stored, self._used = stored, False
        self._false_views: list[tuple[Any, int]] = []

    def images(self, images: Any) -> Any:
        if images.ndim != 4 or not images.is_cpu or images.dtype is not torch.float32:
            return images
        self._used = True
        return images.contiguous(memory_format=torch.channels_last)

    def handles(self, func: Any) -> bool:
        if self._used and func in _BY_STRIDES:
            raise Defeated("the model relies on the strides of a convolution's output")
        return self._used and func in _VIEWS

    def view(self, func: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """What was a view in the model's own layout may now be a copy, which only a later write could tell."""
        try:
            result = func(tensor, *args, **kwargs)
        except RuntimeError:
            if func is not torch.Tensor.view:
                raise
            result = tensor.reshape(*args, **kwargs)
        if _root(self._stored(result)) is _root(self._stored(tensor)):
            return result
        self._false_views += [(x, private.version(x)) for x in map(self._stored, (tensor, result))]
        return result

    def check(self) -> None:
        if any(private.version(tensor) != version for tensor, version in self._false_views):
            raise Defeated("the model writes through a view of a convolution's output")


def _root(tensor: Any) -> Any:
    base = private.view_base(tensor)
    return tensor if base is None else base
