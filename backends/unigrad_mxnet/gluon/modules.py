"""Gluon blocks and parameters, as the core sees them."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from unigrad import errors
from unigrad.contract.module import LayerHook, Module, Run, Running, Slot
from unigrad_mxnet import private
from unigrad_mxnet.intercept import scope
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import cast, constant, cut, dtype_of, emit, full_like, op
from unigrad_mxnet.runtime.session import current, recording, session, standing_in, untraced
from unigrad_mxnet.runtime.tape import Attrs, attribute

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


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
    if name.endswith(_STATISTICS):
        return "state"
    # Gluon also declares a normalisation's scale and shift not differentiable, where it is told to learn none.
    fixed = isinstance(parameter, mx.gluon.Constant) or name.endswith(("gamma", "beta"))
    return "frozen" if fixed or private.is_differentiable(parameter) else "state"


def _gets_a_copy(slot: Slot) -> bool:
    """BatchNorm never writes its statistics in a call. Any other state may be written, even through a view."""
    return slot.role == "state" and not slot.name.endswith(_STATISTICS)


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

    def modes(self) -> Hashable:
        return mx.autograd.is_training(), tuple(slot.origin.grad_req == "null" for slot in self.slots)

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        self._restore()
        own = self.read()
        with scope(), ExitStack() as stack:
            forward = _Pass(self.slots, own, run, self._overwritten)
            stand_ins = {}
            for slot, array, given in zip(self.slots, own, arrays, strict=True):
                if _gets_a_copy(slot):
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


class _Pass:
    """One forward pass of a model. The repairs tell it what the operators would do to the model's arrays."""

    def __init__(self, slots: list[Slot], arrays: list[Array], run: Run, overwritten: dict[int, Any]) -> None:
        self.slots, self.arrays, self.run = slots, arrays, run
        self.positions = {id(array): position for position, array in enumerate(arrays)}
        self.watches_layers = run.on_layer is not None
        self.batches: list[tuple[Array, int, int, Attrs]] = []
        self.overwritten = overwritten

    @contextmanager
    def entered(self) -> Iterator[None]:
        training, leaves = mx.autograd.is_training(), session.leaves
        session.leaves = leaves | {id(a) for a in self.arrays if id(a) not in session.lent}
        session.passes.append(self)
        try:
            mx.autograd.set_training(training if self.run.training is None else self.run.training)
            with recording(True):
                yield
        finally:
            session.passes.pop()
            session.leaves = leaves
            mx.autograd.set_training(training)

    def before_write(self, arrays: list[Array]) -> None:
        for array in arrays:
            position = self.positions.get(id(array))
            if position is not None and session.tape:
                session.tape.effects.append("writes to a parameter")
            if position is not None and id(array) not in self.overwritten and not _gets_a_copy(self.slots[position]):
                with untraced():
                    self.overwritten[id(array)] = cut(array), constant("_copy", array)

    def on_batch_statistics(self, x: Array, mean: Array, variance: Array, attrs: Attrs) -> None:
        position = self.positions.get(id(mean))
        if self.run.sample is not None and (position is not None or self is session.passes[-1]):
            name = "BatchNorm" if position is None else self.slots[position].name
            raise errors.batch_statistics(name.rpartition(".")[0] or "BatchNorm")
        if self.run.keeps_state and position is not None and id(variance) in self.positions:
            self.batches.append((x, position, self.positions[id(variance)], attrs))

    def state(self) -> dict[int, Array]:
        held = current(self.arrays)
        values = {p: held[p] for p, slot in enumerate(self.slots) if _gets_a_copy(slot)}
        with recording(False):
            for x, mean, variance, attrs in self.batches:
                momentum = attribute(attrs, "momentum", 0.9)
                moments = _moments(cast(x, held[mean].dtype), attribute(attrs, "axis", 1))
                for position, moment in zip((mean, variance), moments, strict=True):
                    values[position] = values.get(position, held[position]) * momentum + moment * (1 - momentum)
        return values


def _moments(x: Array, axis: int) -> tuple[Array, Array]:
    """By BatchNorm itself, which is many times faster than the reductions. It gives 1 / sqrt(variance + eps)."""
    ones, eps = full_like(x, 1, (x.shape[axis],)), 2.0**-40
    attrs = {"axis": axis % x.ndim, "eps": eps, "output_mean_var": True, "cudnn_off": True}
    _, mean, inverse_deviation = emit("BatchNorm", [x, ones, ones, full_like(ones, 0), full_like(ones, 1)], attrs)
    return mean, op("relu", inverse_deviation**-2 - eps)
