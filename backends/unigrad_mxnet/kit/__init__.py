"""The conformance suite's models and tools in MXNet."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from unigrad.conformance.kit import Function, Kit
from unigrad.conformance.nets import Net, Weights

from .models import Model, nn
from .ops import OPS, mx
from .pitfalls import EXTRAS

_HYBRIDIZE: dict[str, dict[str, bool]] = {"hybridized": {}, "static": {"static_alloc": True, "static_shape": True}}


def _lazy_dense(outputs: int) -> Any:
    layer = nn.Dense(outputs)
    layer.initialize()
    return layer


def _was_recorded(array: Any) -> bool:
    """An array that a recorded operator merely read is in a graph too, as a leaf."""
    try:
        return mx.autograd.get_symbol(array).get_children() is not None
    except mx.MXNetError:
        return False


class MXNetKit(Kit):
    name = "mxnet"
    flavours = ("eager", *_HYBRIDIZE)
    traced = tuple(_HYBRIDIZE)
    pauses: ClassVar = {"pause": mx.autograd.pause}
    extras: ClassVar = EXTRAS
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
        return array.grad is not None or _was_recorded(array)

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

    def descend(self, model: Any, tree: Any) -> Any:
        for gradient, parameter in tree:
            parameter.set_data(parameter.data() - gradient)
        return model

    def native_grad(self, function: Function, x: Any) -> Any:
        x = x.copy()
        x.attach_grad()
        with mx.autograd.record(train_mode=False):
            y = function(x)
        y.backward(train_mode=False)
        return x.grad.copy()


KIT = MXNetKit
