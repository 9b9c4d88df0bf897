"""The normalisations in elementary operators. Each takes the arguments of its namesake in `torch`."""

from typing import Any

import torch


def _widened(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _standardised(x: Any, axes: range | tuple[int, ...], eps: float, centre: bool = True) -> Any:
    x, axes = _widened(x), tuple(axes)
    x = x - x.mean(axes, keepdim=True) if centre else x
    return x * ((x * x).mean(axes, keepdim=True) + eps).rsqrt()


def affine(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [v if v is None else v.reshape(-1, *(1,) * (x.ndim - 2)) for v in vectors]


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: Any = None
) -> Any:
    return affine(_standardised(input, range(-len(normalized_shape), 0), eps), weight, bias)


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    eps = torch.finfo(_widened(input).dtype).eps if eps is None else eps
    return affine(_standardised(input, range(-len(normalized_shape), 0), eps, centre=False), weight, None)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: Any = None
) -> Any:
    groups = _standardised(input.unflatten(1, (num_groups, -1)), range(2, input.ndim + 1), eps)
    return affine(groups.flatten(1, 2), *by_channel(input, weight, bias))


def by_running_statistics(input: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    weight, bias, mean, variance = by_channel(input, weight, bias, mean, variance)
    scale = affine((_widened(variance) + eps).rsqrt(), weight, None)
    return affine(_widened(input) - mean, scale, bias)


def batch_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, training: bool, momentum: float,
    eps: float, cudnn_enabled: Any = None,
) -> Any:  # fmt: skip
    if not training:
        return by_running_statistics(input, weight, bias, running_mean, running_var, eps)
    return affine(_standardised(input, (0, *range(2, input.ndim)), eps), *by_channel(input, weight, bias))


def instance_norm(
    input: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, use_input_stats: bool, momentum: float,
    eps: float, cudnn_enabled: Any = None,
) -> Any:  # fmt: skip
    if not use_input_stats:
        return by_running_statistics(input, weight, bias, running_mean, running_var, eps)
    return group_norm(input, input.shape[1], weight, bias, eps)


def weight_norm(v: Any, g: Any, dim: int = 0) -> Any:
    return v * (g / torch.norm_except_dim(_widened(v), 2, dim))
