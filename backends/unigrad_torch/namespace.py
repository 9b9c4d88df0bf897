"""array-api-compat's torch namespace, with thinner forms of the functions that small calls spend their time in."""

import types
from typing import Any

import numpy as np
import torch
from array_api_compat import torch as compat

DTYPES = {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def to_numpy(array: Any) -> np.ndarray:
    return (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)


def _sum(x: Any, /, *, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Any:
    return x.clone() if axis == () else torch.sum(x, axis, keepdims, dtype=dtype)


def _mean(x: Any, /, *, axis: Any = None, keepdims: bool = False) -> Any:
    return x.clone() if axis == () else torch.mean(x, axis, keepdims)


def _reshape(x: Any, /, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)


def _clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    if isinstance(min, torch.Tensor) != isinstance(max, torch.Tensor) and min is not None and max is not None:
        return x.clamp(min=min).clamp(max=max)
    return x if min is None and max is None else x.clamp(min, max)


def _take_along_axis(x: Any, indices: Any, /, *, axis: int = -1) -> Any:
    return torch.gather(x, axis, indices.long())


def _with_scalars(function: Any) -> Any:
    def wrapped(x1: Any, x2: Any, /) -> Any:
        x1, x2 = (x2, x1) if not isinstance(x1, torch.Tensor) else (x1, x2)
        return function(x1, x2 if isinstance(x2, torch.Tensor) else torch.full((), x2, dtype=torch.result_type(x1, x2)))

    return wrapped


xp = types.SimpleNamespace(**{name: getattr(compat, name) for name in dir(compat) if not name.startswith("_")})
vars(xp).update(
    clip=_clip,
    maximum=_with_scalars(torch.maximum),
    mean=_mean,
    minimum=_with_scalars(torch.minimum),
    reshape=_reshape,
    sum=_sum,
    take_along_axis=_take_along_axis,
)
