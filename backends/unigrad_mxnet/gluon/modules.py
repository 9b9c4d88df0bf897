"""Gluon blocks and parameters, as the core sees them."""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from unigrad import errors
from unigrad.contract.module import LayerHook, Module, Run, Running, Slot
from unigrad_mxnet import private
from unigrad_mxnet.gluon.forward_pass import STATISTICS, ForwardPass, gets_a_copy
from unigrad_mxnet.intercept import scope
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import constant, dtype_of
from unigrad_mxnet.runtime.session import recording, standing_in


def overwrite(array: Array, value: Array) -> None:
    """In place, so that the array keeps its gradient buffer and a `static_alloc` graph its address."""
    with recording(False):
        _clear(array)
        private.invoke("_copyto", [value], {}, array)


def _clear(array: Array) -> None:
    """After an inference pass oneDNN may hold a kernel in a layout that nothing can be copied to."""
    private.invoke("_zeros", [], {"shape": array.shape, "dtype": dtype_of(array)}, array)


def _role(name: str, parameter: Any) -> Any:
    if parameter.grad_req != "null":
        return "weight"
    if name.endswith(STATISTICS):
        return "state"
    # Gluon also declares a normalisation's scale and shift not differentiable, where it is told to learn none.
    fixed = isinstance(parameter, mx.gluon.Constant) or name.endswith(("gamma", "beta"))
    return "frozen" if fixed or private.is_differentiable(parameter) else "state"


def _walk(block: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, block
    for name, child in private.children(block).items():
        yield from _walk(child, f"{path}{name}.")


class GluonModule(Module):
    """A block, or one parameter. Of a parameter's copies it reads the one on the context of `like`."""

    def __init__(self, model: Any, like: Array | None) -> None:
        self.model, self.ctx = model, None if like is None else like.ctx
        if isinstance(model, mx.gluon.Block):
            named = [(path + n, p) for path, b in _walk(model) for n, p in private.own_parameters(b).items()]
        else:
            named = [("", model)] if isinstance(model, mx.gluon.Parameter) else list(model.items())
        self.unbuilt = any(private.is_deferred(p) for _, p in named)
        for name, parameter in named:
            if not private.copies(parameter) and not private.is_deferred(parameter):
                raise errors.ArgumentError(
                    f"A model's parameters must be initialised, but {name or parameter.name!r} is not. "
                    "Call .initialize() or .load_parameters() first."
                )
        self._overwritten: dict[int, tuple[Array, Array]] = {}  # What passes wrote to, and its old value.
        self.slots = [Slot(name, _role(name or p.name, p), p) for name, p in named if private.copies(p)]

    def read(self) -> list[Array]:
        return [self._nearest(private.copies(slot.origin)) for slot in self.slots]

    def _nearest(self, copies: list[Array]) -> Array:
        return copies[0] if len(copies) == 1 else next((a for a in copies if a.ctx == self.ctx), copies[0])

    def write(self, values: Mapping[int, Array]) -> Any:
        # The new values may be these very arrays in another order.
        with recording(False):
            for position, value in [(position, value.copy()) for position, value in values.items()]:
                parameter = self.slots[position].origin
                for array in private.copies(parameter):
                    _clear(array)
                parameter.set_data(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        if not isinstance(self.model, mx.gluon.Block):
            return {}
        return {path[:-1]: block for path, block in _walk(self.model) if path}

    def holders(self) -> Iterator[tuple[Any, Collection[Any]]]:
        blocks = (block for _, block in _walk(self.model)) if isinstance(self.model, mx.gluon.Block) else ()
        return ((holder, list(holder)) for block in blocks for holder in private.holders(block))

    def modes(self) -> Hashable:
        return mx.autograd.is_training(), tuple(slot.origin.grad_req == "null" for slot in self.slots)

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        self._restore()
        own = self.read()
        with scope(), ExitStack() as stack:
            forward = ForwardPass(self.slots, own, run, self._overwritten)
            stand_ins = {}
            for slot, array, given in zip(self.slots, own, arrays, strict=True):
                if gets_a_copy(slot):
                    given = constant("_copy", given)
                if given is not array:
                    stand_ins[id(array)] = array, given
            if stand_ins:
                stack.enter_context(standing_in(*zip(*stand_ins.values(), strict=True)))
            if run.on_layer:
                own_call = {"": self.model} if run.hooks("") and isinstance(self.model, mx.gluon.Block) else {}
                stack.callback(_unhook, _hook({**own_call, **self.layers()}, run.on_layer))
            stack.enter_context(forward.entered())
            yield Running(self.model, forward.state)

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        """A weight that a pass writes to is put back only now, as the backward pass reads it."""
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        while self._overwritten:
            overwrite(*self._overwritten.popitem()[1])


def _hook(layers: Mapping[str, Any], on_layer: LayerHook) -> list[tuple[Any, Any]]:
    """Gluon's own hooks cannot replace an output. A layer with two names is hooked by its first."""

    def forward(name: str, layer: Any, native: Callable[..., Any], *args: Any) -> Any:
        return on_layer(name, layer, args, native(*args))

    hooked = []
    for name, layer in {id(layer): (name, layer) for name, layer in reversed(list(layers.items()))}.values():
        hooked.append((layer, vars(layer).get("forward")))
        vars(layer)["forward"] = functools.partial(forward, name, layer, layer.forward)
    return hooked


def _unhook(hooked: list[tuple[Any, Any]]) -> None:
    for layer, own in hooked:
        del vars(layer)["forward"]
        if own is not None:
            vars(layer)["forward"] = own
