"""The conformance suite's models and tools in MXNet. The operators serve arrays and symbols alike."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

import unigrad as ug
from unigrad.conformance import nets
from unigrad.conformance.kit import Function, Kit
from unigrad.conformance.nets import EPSILON, LayerWeights, Net, Scope, Weights

mx = ug.load("mxnet")
nn = mx.gluon.nn


def _module(x: Any) -> Any:
    return mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd


def _op(name: str, **fixed: Any) -> Function:
    return lambda x, *rest, **options: getattr(_module(x), name)(x, *rest, **fixed, **options)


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
    return mx.sym.arange(count) if _module(like) is mx.sym else mx.nd.arange(count, ctx=like.context)


_SAME_NAME = "exp log sqrt sin tanh abs sigmoid relu sign round floor clip softmax log_softmax reshape transpose"
OPS = SimpleNamespace(
    **{name: _op(name) for name in _SAME_NAME.split()},
    **{name: _op(f"broadcast_{name}") for name in ("add", "mul", "div", "maximum")},
    **{name: _op(name, axis=-1) for name in ("max", "prod", "norm", "argmax")},
    relu_in_place=_op("relu"),
    softplus=_op("Activation", act_type="softrelu"),
    where_positive=lambda test, a, b: _module(a).where(test > 0, a, b),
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
    sine_loop=lambda x: _module(x).contrib.foreach(lambda _, h: (h, h.sin()), _positions(2, x), x)[1],
    stop_gradient=_op("stop_gradient"),
    without_grad=_without_grad,
)


class Composed(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    """A layer that Gluon lacks: `function(F, x, **parameters)`."""

    def __init__(self, function: Function, **shapes: nets.Shape) -> None:
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            setattr(self, name, self.params.get(name, shape=shape))

    def hybrid_forward(self, F: Any, x: Any, **parameters: Any) -> Any:
        return self.function(F, x, **parameters)


def _rms_norm(F: Any, x: Any, gamma: Any) -> Any:
    return F.broadcast_mul(F.broadcast_div(x, F.sqrt(F.mean(F.square(x), axis=-1, keepdims=True) + EPSILON)), gamma)


def _group_norm(groups: int, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
    """Gluon's own layer has one scale per group, not per channel."""
    grouped = x.reshape((0, groups, -1))
    centred = F.broadcast_sub(grouped, grouped.mean(axis=2, keepdims=True))
    spread = F.sqrt(F.square(centred).mean(axis=2, keepdims=True) + EPSILON)
    normal = F.reshape_like(F.broadcast_div(centred, spread), x)
    return F.broadcast_add(F.broadcast_mul(normal, gamma.reshape((1, -1, 1, 1))), beta.reshape((1, -1, 1, 1)))


class Attention(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    def __init__(self, spec: nets.Attention) -> None:
        super().__init__()
        self.spec = spec
        for part in "qkvo":
            setattr(self, part, nn.Dense(spec.size, in_units=spec.size, flatten=False))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        heads = self.spec.heads
        q, k, v = (
            layer(x).reshape((0, 0, heads, -1)).swapaxes(1, 2).reshape((-3, 0, 0)) for layer in (self.q, self.k, self.v)
        )
        scores = F.batch_dot(q, k, transpose_b=True) / (self.spec.size / heads) ** 0.5
        if self.spec.causal:
            time = F.contrib.arange_like(x, axis=1)
            future = F.broadcast_greater(time.reshape((1, 1, -1)), time.reshape((1, -1, 1)))
            scores = F.broadcast_sub(scores, future * 1e4)
        mixed = F.batch_dot(F.softmax(scores), v)
        return self.o(mixed.reshape((-4, -1, heads, 0, 0)).swapaxes(1, 2).reshape((0, 0, -1)))


def _block(spec: nets.Layer, w: LayerWeights) -> tuple[Any, dict[str, Any]]:
    """The layer, and its parameters' values by attribute path."""
    affine = {"gamma": w.get("scale"), "beta": w.get("bias")}
    match spec:
        case nets.Dense():
            layer = nn.Dense(spec.outputs, in_units=spec.inputs, use_bias=spec.bias, flatten=False)
            return layer, {"weight": w["kernel"].T, "bias": w.get("bias")}
        case nets.Conv():
            padding = spec.padding if spec.fill == "zeros" else 0
            layer = getattr(nn, f"Conv{len(spec.window)}D")(
                spec.outputs,
                spec.window,
                spec.stride,
                padding,
                spec.dilation,
                spec.groups,
                in_channels=spec.inputs,
            )
            return layer, {"weight": np.moveaxis(w["kernel"], (-1, -2), (0, 1)), "bias": w["bias"]}
        case nets.LayerNorm():
            return nn.LayerNorm(epsilon=EPSILON, center=spec.bias, in_channels=spec.size), affine
        case nets.RMSNorm():
            return Composed(_rms_norm, gamma=(spec.size,)), affine
        case nets.GroupNorm() if spec.groups == spec.size:
            return nn.GroupNorm(spec.groups, EPSILON), affine
        case nets.GroupNorm():
            return Composed(partial(_group_norm, spec.groups), gamma=(spec.size,), beta=(spec.size,)), affine
        case nets.BatchNorm():
            statistics = {"running_mean": w["mean"], "running_var": w["variance"]}
            return nn.BatchNorm(epsilon=EPSILON, in_channels=spec.size), affine | statistics
        case nets.Embedding():
            return nn.Embedding(spec.tokens, spec.size, sparse_grad=spec.sparse), {"weight": w["table"]}
        case nets.Attention():
            kernels = {f"{part}.weight": w[part].T for part in "qkvo"}
            return Attention(spec), kernels | {f"{part}.bias": w[f"{part}_bias"] for part in "qkvo"}
        case nets.Recurrent():
            return getattr(mx.gluon.rnn, spec.cell.upper())(spec.size, layout="NTC", input_size=spec.inputs), {
                "l0_i2h_weight": w["kernel"].T,
                "l0_h2h_weight": w["recurrent"].T,
                "l0_i2h_bias": w["bias"],
                "l0_h2h_bias": w["spare_bias"],
            }
        case nets.Dropout():
            return nn.Dropout(spec.rate), {}
    raise TypeError(f"the MXNet kit has no layer for {spec}")


def _pad(spec: nets.Conv, x: Any) -> Any:
    F, width = _module(x), spec.padding
    if spec.fill == "reflect":
        return F.pad(x, mode="reflect", pad_width=(0, 0, 0, 0, *[width] * 4))
    for axis in (2, 3):
        x = F.concat(x.slice_axis(axis, -width, None), x, x.slice_axis(axis, 0, width), dim=axis)
    return x


class Model(mx.gluon.HybridBlock):  # type: ignore[name-defined]
    def __init__(self, net: Net, weights: Weights, context: Any, dtype: str) -> None:
        super().__init__()
        self.net = net
        values = {}
        for name, spec in net.layers.items():
            if isinstance(spec, nets.Weight):
                layer = self.params.get(name, shape=spec.shape)
                values[name] = weights[name]["value"]
            elif isinstance(spec, nets.Same):
                layer = getattr(self, spec.layer)
            else:
                layer, own = _block(spec, weights[name])
                values |= {f"{name}.{path}": value for path, value in own.items() if value is not None}
            setattr(self, name, layer)
        self.cast(dtype)
        self.initialize(mx.init.Zero(), context)
        for path, value in values.items():
            parameter: Any = self
            for attribute in path.split("."):
                parameter = getattr(parameter, attribute)
            parameter.set_data(mx.nd.array(value, context, parameter.dtype))

    def hybrid_forward(self, F: Any, x: Any, *more: Any, **bare: Any) -> Any:
        def layer(name: str) -> Any:
            spec, block = self.net.spec(name), bare[name] if name in bare else getattr(self, name)
            if isinstance(spec, nets.Conv) and spec.fill != "zeros":
                return lambda x: block(_pad(spec, x))
            if isinstance(spec, nets.Embedding) and spec.padding_id is not None:
                return lambda x: F.broadcast_mul(block(x), (x != spec.padding_id).astype("float32").expand_dims(-1))
            return block

        def table(name: str) -> Any:
            weight = getattr(self, name).weight
            return weight.var() if F is mx.sym else weight.data(x.context)

        return self.net.forward(Scope(self.net, OPS, layer, table), x, *more)


def _pooling_in_inference_mode(t: Any) -> None:
    """MKL-DNN's max pooling keeps its workspace only in training mode."""
    x = np.random.default_rng(0).permutation(384).reshape(2, 3, 8, 8) / 384
    maxima = x.reshape(2, 3, 4, 2, 4, 2).max((3, 5)).repeat(2, 2).repeat(2, 3)
    for hybridized in (False, True):
        layer = nn.MaxPool2D()
        layer.hybridize(hybridized)
        t.expect(1.0 * (x == maxima), ug.input_grad, layer, t.array(x))


def _asynchronous_failure(t: Any) -> None:
    """The engine reports an operator's failure when its result is read, which may be long after."""

    def failing(x: Any) -> Any:
        return x * mx.nd.random.normal(0, -1, shape=x.shape, ctx=x.context)

    try:
        t.bind(ug.input_grad, failing)(t.array([1, 2]))
    except (mx.MXNetError, ValueError) as error:
        if "scale" not in str(error):
            raise
    else:
        raise AssertionError("the operator's failure did not come from the call that caused it")
    t.expect(np.array([2, 4]), ug.input_grad, lambda x: x * x, t.array([1, 2]))


_HYBRIDIZE: dict[str, dict[str, bool]] = {
    "hybridized": {},
    "static": {"static_alloc": True, "static_shape": True},
}


def _lazy_dense(outputs: int) -> Any:
    layer = nn.Dense(outputs)
    layer.initialize()
    return layer


class MXNetKit(Kit):
    name = "mxnet"
    flavours = ("eager", *_HYBRIDIZE)
    traced = tuple(_HYBRIDIZE)
    pauses: ClassVar = {"pause": mx.autograd.pause}
    extras: ClassVar = {
        "max_pooling": _pooling_in_inference_mode,
        "asynchronous_failure": _asynchronous_failure,
    }
    lazy_dense = _lazy_dense
    scalar_shape = (1,)
    ops = OPS

    @staticmethod
    def devices() -> list[str]:
        return ["cpu:0", "cpu:1", *(f"gpu:{index}" for index in range(mx.context.num_gpus()))]

    @property
    def context(self) -> Any:
        kind, index = self.device.split(":")
        return mx.Context(kind, int(index))

    def array(self, values: np.ndarray, dtype: str | None = None) -> Any:
        return mx.nd.array(np.atleast_1d(values), self.context, dtype or "int32")

    def numpy(self, array: Any) -> np.ndarray:
        return array.asnumpy()

    def describe(self, array: Any) -> tuple[str, str] | None:
        if not isinstance(array, mx.nd.NDArray) or array.stype != "default":
            return None
        return np.dtype(array.dtype).name, f"{array.context.device_type}:{array.context.device_id}"

    def history(self, array: Any) -> Any:
        return array.grad is not None

    def build(self, net: Net, weights: Weights, example: tuple[Any, ...], dtype: str) -> Any:
        model = Model(net, weights, self.context, dtype)
        if self.flavour in _HYBRIDIZE:
            model.hybridize(**_HYBRIDIZE[self.flavour])
        for parameter in model.collect_params().values():
            if parameter.grad_req != "null" and parameter.grad().stype == "default":
                parameter.grad()[:] = 7  # as if a backward pass had run
        return model

    def state(self, model: Any) -> dict[str, Any]:
        state: dict[str, Any] = {"autograd mode": (mx.autograd.is_recording(), mx.autograd.is_training())}
        if not isinstance(model, mx.gluon.Block):
            return state

        def note(block: Any) -> None:
            hooks = [len(hooks) for key, hooks in vars(block).items() if key.endswith("_hooks")]
            state[f"hooks and hybridization of {block.name}"] = hooks, getattr(block, "_active", None)

        model.apply(note)
        for name, parameter in model.collect_params().items():
            state[name] = parameter.data().asnumpy()
            state[f"identity of {name}"] = id(parameter.data()), parameter.grad_req
            state[f"{name}.grad"] = None if parameter.grad_req == "null" else parameter.grad().asnumpy()
        return state

    def weight(self, model: Any, name: str) -> Any:
        return getattr(model, name).data()

    def freeze(self, model: Any, layer: str) -> None:
        getattr(model, layer).collect_params().setattr("grad_req", "null")

    def native_grad(self, function: Function, x: Any) -> Any:
        x = x.copy()
        x.attach_grad()
        with mx.autograd.record(train_mode=False):
            y = function(x)
        y.backward(train_mode=False)
        return x.grad.copy()


KIT = MXNetKit
