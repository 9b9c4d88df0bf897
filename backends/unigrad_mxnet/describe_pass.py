"""A forward pass on MXNet, seen from inside: the tape lists every operator."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unigrad import cleanup
from unigrad.contract.backend import Arrays
from unigrad.contract.inspector import Inspector
from unigrad.diagnosis.flow import TO_INTEGER, Flow
from unigrad.porting.form import Layer
from unigrad_mxnet import intercept, private
from unigrad_mxnet.describe import CONVOLUTIONS, describe, nn
from unigrad_mxnet.private import NDArray, mx
from unigrad_mxnet.rules import repairs
from unigrad_mxnet.runtime import operators
from unigrad_mxnet.runtime.session import current, session, stand_in
from unigrad_mxnet.runtime.tape import Attrs


class MXNetInspector(Inspector):
    libraries = ("mxnet",)

    def describe(self, layer: Any, nest: Any) -> list[Layer]:
        return describe(layer)

    def fused_activation(self, layer: Any) -> tuple[Any, str] | None:
        fuses = isinstance(layer, (nn.Dense, *CONVOLUTIONS)) and layer.act is not None
        return (layer.act, "forward") if fuses else None

    def stop_gradient(self, array: Any) -> Any:
        return operators.cut(array)

    def aliases(self, array: Any) -> list[Any]:
        return current([array])

    @contextmanager
    def following(self, flow: Flow) -> Iterator[None]:
        with intercept.tracing():
            intercept.apply(_Follower(flow).patches())
            yield

    @contextmanager
    def substituting(self, variables: Arrays, values: Arrays) -> Iterator[Arrays]:
        with cleanup.Block():
            stand_in(variables, values)
            yield variables


class _Follower:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def patches(self) -> list[tuple[Any, str, Any]]:
        flow, asnumpy, custom = self._flow, NDArray.asnumpy, mx.autograd.Function.__call__
        pause = type(mx.autograd.pause())
        enter = pause.__enter__

        def read(array: Any) -> Any:
            flow.cuts_by(".asscalar()" if flow.called() == "asscalar" else "NumPy", current([array]), leaves=True)
            return asnumpy(array)

        def entering(scope: Any) -> None:
            enter(scope)
            if not mx.autograd.is_recording():
                flow.pauses("autograd.pause")

        def call(function: Any, *inputs: Any) -> Any:
            with flow.unseen():  # It pauses recording, and cuts nothing.
                result = custom(function, *inputs)
            outputs = result if isinstance(result, list | tuple) else [result]
            flow.operation("", current(inputs), outputs, outputs)
            return result

        return [
            (session.tape, "add", self._add),
            private.operator_patch(operators.in_call, self._run),
            (NDArray, "asnumpy", read),
            (pause, "__enter__", entering),
            (mx.autograd.Function, "__call__", call),
        ]

    def _run(self, name: str, inputs: Sequence[Any], attrs: Attrs, out: Any = None) -> Arrays:
        flow, given = self._flow, current(inputs)
        with flow.unseen():  # A repair may turn the operator into others.
            outputs = repairs.run(name, inputs, attrs, out)
        self._note(name, given, outputs, mx.autograd.is_recording())
        return outputs

    def _add(self, name: str, inputs: Sequence[Any], attrs: Attrs, outputs: Arrays, recorded: bool) -> None:
        self._note("detach" if name == "BlockGrad" else name, current(inputs), outputs, recorded)

    def _note(self, name: str, inputs: Arrays, outputs: Arrays, recorded: bool) -> None:
        if name == "BlockGrad":
            name = "stop_gradient"
        elif name in ("Cast", "_copyto") and not operators.is_float(outputs[0]):
            name = TO_INTEGER
        if name not in (*repairs.PREDICATES, "ones_like", "zeros_like", "shape_array", "size_array"):
            self._flow.operation(name, inputs, outputs, outputs, "" if recorded else "autograd.pause")
