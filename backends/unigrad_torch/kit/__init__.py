"""The conformance suite's models and tools in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from unigrad.conformance import nets
from unigrad.conformance.kit import Function, Kit
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights
from unigrad_torch.kit.pitfalls import EXTRAS


class Cube(torch.autograd.Function):
    """In the old style, without `setup_context`, which `torch.func` cannot transform."""

    @staticmethod
    def forward(ctx: Any, x: Any) -> Any:
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx: Any, cotangent: Any) -> Any:
        return 3 * ctx.saved_tensors[0] ** 2 * cotangent


def _without_grad(function: Function, x: Any) -> Any:
    with torch.no_grad():
        return function(x)


_SAME_NAME = "exp log sqrt sin tanh abs sigmoid relu sign round floor clip maximum add mul div matmul reshape"
OPS = SimpleNamespace(
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    relu_in_place=torch.relu_,
    softplus=functional.softplus,
    softmax=lambda x: x.softmax(-1),
    log_softmax=lambda x: x.log_softmax(-1),
    where_positive=lambda test, a, b: torch.where(test > 0, a, b),
    sum=lambda x, axis=-1: x.sum(axis),
    mean=lambda x, axis=-1: x.mean(axis),
    max=lambda x: x.amax(-1),
    prod=lambda x: x.prod(-1),
    norm=lambda x: x.norm(dim=-1),
    einsum=lambda x, w: torch.einsum("...i,ijk->...jk" if w.ndim == 3 else "...i,ij->...j", x, w),
    transpose=torch.permute,
    concat=lambda *parts: torch.cat(parts, -1),
    split=lambda x: x.chunk(2, -1),
    positions=lambda count, like: torch.arange(count, device=like.device),
    to_image=lambda x, rank=4: x.movedim(-1, 1),  # channels-last in memory
    from_image=lambda x, rank=4: x.movedim(1, -1),
    max_pool=lambda x: functional.max_pool2d(x, 2),
    average_pool=lambda x: functional.avg_pool2d(x, 2),
    number=lambda x: x.sum().item(),
    checkpoint=partial(checkpoint, use_reentrant=False),
    reentrant_checkpoint=partial(checkpoint, use_reentrant=True),
    custom_cube=Cube.apply,
    sine_loop=lambda x: x.sin().sin(),
    stop_gradient=lambda x: x.detach(),
    without_grad=_without_grad,
    argmax=lambda x: x.argmax(-1).to(x.dtype),
)


def _module(spec: nets.Layer, w: LayerWeights) -> tuple[Any, dict[str, Any]]:
    """The layer, and its state in torch's layout."""
    affine = {"weight": w.get("scale"), "bias": w.get("bias")}
    match spec:
        case nets.Dense():
            return nn.Linear(spec.inputs, spec.outputs, spec.bias), affine | {"weight": w["kernel"].T}
        case nets.Conv():
            layer = getattr(nn, f"Conv{len(spec.window)}d")(*spec.arguments, padding_mode=spec.fill)
            return layer, affine | {"weight": np.moveaxis(w["kernel"], (-1, -2), (0, 1))}
        case nets.LayerNorm():
            return nn.LayerNorm(spec.size, EPSILON, bias=spec.bias), affine
        case nets.RMSNorm():
            return nn.RMSNorm(spec.size, EPSILON), affine
        case nets.GroupNorm():
            return nn.GroupNorm(spec.groups, spec.size, EPSILON), affine
        case nets.BatchNorm():
            layer = (nn.BatchNorm2d if spec.images else nn.BatchNorm1d)(spec.size, EPSILON)
            return layer, affine | {"running_mean": w["mean"], "running_var": w["variance"]}
        case nets.Embedding():
            return nn.Embedding(spec.tokens, spec.size, spec.padding_id, sparse=spec.sparse), {"weight": w["table"]}
        case nets.Attention():
            return nn.MultiheadAttention(spec.size, spec.heads, batch_first=True), {
                "in_proj_weight": np.concatenate([w[part].T for part in "qkv"]),
                "in_proj_bias": np.concatenate([w[f"{part}_bias"] for part in "qkv"]),
                "out_proj.weight": w["o"].T,
                "out_proj.bias": w["o_bias"],
            }
        case nets.Recurrent():
            return getattr(nn, spec.cell.upper())(spec.inputs, spec.size, batch_first=True), {
                "weight_ih_l0": w["kernel"].T,
                "weight_hh_l0": w["recurrent"].T,
                "bias_ih_l0": w["bias"],
                "bias_hh_l0": w["spare_bias"],
            }
        case nets.Dropout():
            return nn.Dropout(spec.rate), {}
    raise TypeError(f"the torch kit has no layer for {spec}")


def _attend(layer: Any, causal: bool, x: Any) -> Any:
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1) if causal else None
    return layer(x, x, x, attn_mask=mask, need_weights=False)[0]


class Model(nn.Module):
    def __init__(self, net: Net, weights: Weights) -> None:
        super().__init__()
        self.net = net
        for name, spec in net.layers.items():
            if isinstance(spec, nets.Weight):
                layer = nn.Parameter(torch.tensor(weights[name]["value"]))
            elif isinstance(spec, nets.Same):
                layer = getattr(self, spec.layer)
            else:
                layer, values = _module(spec, weights[name])
                state = {key: torch.tensor(value) for key, value in values.items() if value is not None}
                layer.double().load_state_dict(layer.state_dict() | state)
            setattr(self, name, layer)

    def layer(self, name: str) -> Any:
        spec, layer = self.net.spec(name), getattr(self, name)
        if isinstance(spec, nets.Attention):
            return partial(_attend, layer, spec.causal)
        return (lambda x: layer(x)[0]) if isinstance(spec, nets.Recurrent) else layer

    def forward(self, *inputs: Any) -> Any:
        return self.net.forward(Scope(self.net, OPS, self.layer, lambda name: getattr(self, name).weight), *inputs)


def _distributed(model: Any, example: Any) -> Any:
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(model)


_WRAPPERS: dict[str, Callable[[Any, Any], Any]] = {
    # This backend traces as the default one does, and needs no C++ compiler.
    "compiled": lambda model, example: torch.compile(model, backend="aot_eager"),
    "torchscript": lambda model, example: torch.jit.trace(model, example),
    "data_parallel": lambda model, example: nn.DataParallel(model),
    "distributed": _distributed,
}


class TorchKit(Kit):
    name = "torch"
    flavours = ("eager",)
    wrappers = tuple(name for name in _WRAPPERS if name != "torchscript" or hasattr(torch.jit, "trace"))  # Not in 2.16.
    dtypes = ("float16", "bfloat16", "complex64")
    pauses: ClassVar = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
    transforms: ClassVar = {"vmap": torch.vmap, "compile": partial(torch.compile, backend="aot_eager")}
    differentiators: ClassVar = {"grad": lambda function: torch.func.grad(lambda x: function(x).sum())}
    extras = EXTRAS
    lazy_dense = nn.LazyLinear
    hosts_keras = True
    ops = OPS

    @staticmethod
    def devices() -> list[str]:
        return ["cpu:0", *(f"gpu:{index}" for index in range(torch.cuda.device_count()))]

    @property
    def place(self) -> Any:
        return torch.device("cpu" if self.device == "cpu:0" else self.device.replace("gpu", "cuda"))

    @contextmanager
    def precision(self, dtype: str) -> Iterator[None]:
        kernels = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
        before = [kind.fp32_precision for kind in kernels]
        try:
            for kind in kernels:
                kind.fp32_precision = "ieee"
            yield
        finally:
            for kind, setting in zip(kernels, before, strict=True):
                kind.fp32_precision = setting

    def array(self, values: np.ndarray, dtype: str | None = None) -> Any:
        return torch.tensor(values.copy(), dtype=dtype and getattr(torch, dtype), device=self.place)

    def numpy(self, array: Any) -> np.ndarray:
        array = array.detach().cpu().resolve_conj()
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy().copy()

    def describe(self, array: Any) -> tuple[str, str] | None:
        if not isinstance(array, torch.Tensor) or array.layout != torch.strided:
            return None
        device = f"{array.device.type.replace('cuda', 'gpu')}:{array.device.index or 0}"
        return str(array.dtype).removeprefix("torch."), device

    def history(self, array: Any) -> Any:
        return array.requires_grad and (id(array.grad_fn), array.is_leaf and array.grad is None)

    def build(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> Any:
        model = Model(net, weights).to(self.place, getattr(torch, dtype)).eval()
        for parameter in list(model.parameters())[:1]:
            parameter.grad = torch.full_like(parameter, 7)  # as if a backward pass had run
        return _WRAPPERS[self.flavour](model, example) if self.flavour in _WRAPPERS else model

    def state(self, model: Any) -> dict[str, Any]:
        state: dict[str, Any] = {
            "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            "settings": (torch.get_default_dtype(), torch.get_num_threads(), torch.backends.mkldnn.enabled),
            "attention settings": (torch.backends.mha.get_fastpath_enabled(), torch.backends.cuda.flash_sdp_enabled()),
        }
        if not isinstance(model, nn.Module):
            return state
        for name, module in model.named_modules(remove_duplicate=False):
            hooks = [len(hooks) for key, hooks in vars(module).items() if key.endswith("_hooks")]
            state[f"mode and hooks of {name!r}"] = module.training, hooks, "forward" in vars(module)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            state[f"identity of {name}"] = id(parameter), parameter.requires_grad
            state[f"{name}.grad"] = None if parameter.grad is None else self.numpy(parameter.grad)
        return state | {name: self.numpy(array) for name, array in model.state_dict().items()}

    def weight(self, model: Any, name: str) -> Any:
        return getattr(model, name)

    def freeze(self, model: Any, layer: str) -> None:
        getattr(model, layer).requires_grad_(False)

    def train(self, model: Any) -> None:
        model.train()

    def descend(self, model: Any, tree: Any) -> Any:
        with torch.no_grad():
            for gradient, parameter in tree:
                parameter -= gradient
        return model

    def native_grad(self, function: Function, x: Any) -> Any:
        x = x.detach().requires_grad_()
        function(x).sum().backward()
        return x.grad


KIT = TorchKit
