"""The suite's operators in MXNet, for arrays and symbols alike."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import unigrad as ug
from unigrad.conformance.kit import Function

mx = ug.load("mxnet")


def namespace(x: Any) -> Any:
    return mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd


def _op(name: str, **fixed: Any) -> Function:
    return lambda x, *rest, **options: getattr(namespace(x), name)(x, *rest, **fixed, **options)


class Cube(mx.autograd.Function):  # type: ignore[name-defined]
    def forward(self, x: Any) -> Any:
        self.save_for_backward(x)
        return x**3

    def backward(self, cotangent: Any) -> Any:
        return 3 * self.saved_tensors[0] ** 2 * cotangent


def _without_grad(function: Function, x: Any) -> Any:
    with mx.autograd.pause():
        return function(x)


def _positions(count: int, like: Any) -> Any:
    return mx.sym.arange(count) if namespace(like) is mx.sym else mx.nd.arange(count, ctx=like.context)


_SAME_NAME = "exp log sqrt sin tanh abs sigmoid relu sign round floor clip softmax log_softmax reshape transpose"
OPS = SimpleNamespace(
    **{name: _op(name) for name in _SAME_NAME.split()},
    **{name: _op(f"broadcast_{name}") for name in ("add", "mul", "div", "maximum")},
    **{name: _op(name, axis=-1) for name in ("max", "prod", "norm", "argmax")},
    relu_in_place=_op("relu"),
    softplus=_op("Activation", act_type="softrelu"),
    where_positive=lambda test, a, b: namespace(a).where(test > 0, a, b),
    sum=lambda x, axis=-1: x.sum(axis=axis),
    mean=lambda x, axis=-1: x.mean(axis=axis),
    matmul=_op("batch_dot"),
    einsum=_op("dot"),
    concat=_op("concat", dim=-1),
    split=_op("split", num_outputs=2, axis=-1),
    positions=_positions,
    to_image=lambda x, rank=4: x.transpose((0, rank - 1, *range(1, rank - 1))),
    from_image=lambda x, rank=4: x.transpose((0, *range(2, rank), 1)),
    max_pool=_op("Pooling", kernel=(2, 2), stride=(2, 2), pool_type="max"),
    average_pool=_op("Pooling", kernel=(2, 2), stride=(2, 2), pool_type="avg"),
    number=lambda x: float(x.sum().asscalar()),
    custom_cube=lambda x: Cube()(x),
    sine_loop=lambda x: namespace(x).contrib.foreach(lambda _, h: (h, h.sin()), _positions(2, x), x)[1],
    stop_gradient=_op("stop_gradient"),
    without_grad=_without_grad,
)
