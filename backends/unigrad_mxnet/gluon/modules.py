"""Gluon blocks and parameters, as the core sees them."""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unigrad import cleanup, errors, nests
from unigrad.contract.module import LayerHook, Module, Run, Running, Slot
from unigrad_mxnet import private
from unigrad_mxnet.gluon.forward_pass import STATISTICS, ForwardPass, gets_a_copy
from unigrad_mxnet.intercept import scope
from unigrad_mxnet.private import Array, mx
from unigrad_mxnet.runtime.operators import constant
from unigrad_mxnet.runtime.session import recording, stand_in
from unigrad_mxnet.runtime.writes import Guard, clear

_PASSES_TO_INITIALISE = 2  # The one that shows it, and the one on the whole batch.
_replacements: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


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
        self._blocks = list(_walk(model)) if isinstance(model, mx.gluon.Block) else []
        if self._blocks:
            named = [(path + n, p) for path, b in self._blocks for n, p in private.own_parameters(b).items()]
        else:
            named = [("", model)] if isinstance(model, mx.gluon.Parameter) else list(model.items())
        self.unbuilt = any(private.is_deferred(p) for _, p in named)
        for name, parameter in named:
            if not private.copies(parameter) and not private.is_deferred(parameter):
                raise errors.ArgumentError(
                    f"A model's parameters must be initialised, but {name or parameter.name!r} is not. "
                    "Call .initialize() or .load_parameters() first."
                )
        self._guard: Guard | None = None
        self._state: dict[int, Array] = {}  # As the last pass of the call in progress has left it.
        self._flagged: list[int] = []
        self.slots = [Slot(name, _role(name or p.name, p), p) for name, p in named if private.copies(p)]
        states = [slot.name for slot in self.slots if slot.role == "state"]
        self._stateful = {name[: name.rfind(".") + 1] for name in states}  # The paths of their layers.

    def read(self) -> list[Array]:
        arrays = self._own_arrays()
        return nests.replaced(arrays, list(self._state), self._state.values()) if self._state else arrays

    def _own_arrays(self) -> list[Array]:
        return [self._nearest(private.copies(slot.origin)) for slot in self.slots]

    def _nearest(self, copies: list[Array]) -> Array:
        return copies[0] if len(copies) == 1 else next((a for a in copies if a.ctx == self.ctx), copies[0])

    def write(self, values: Mapping[int, Array]) -> Any:
        # The new values may be these very arrays in another order.
        with recording(False):
            for position, value in [(position, value.copy()) for position, value in values.items()]:
                parameter = self.slots[position].origin
                for array in private.copies(parameter):
                    clear(array)
                parameter.set_data(value)
        return self.model

    def layers(self) -> Mapping[str, Any]:
        return {path[:-1]: block for path, block in self._blocks if path}

    def holders(self) -> Iterator[tuple[Any, Collection[Any]]]:
        return ((holder, list(holder)) for _, block in self._blocks for holder in private.holders(block))

    def attributes(self) -> list[dict[str, Any]]:
        return [vars(block) for _, block in self._blocks]

    def flagged(self) -> list[int]:
        return self._flagged

    def modes(self) -> Hashable:
        return mx.autograd.is_training(), tuple(slot.origin.grad_req == "null" for slot in self.slots)

    @contextmanager
    def running(self, arrays: list[Array], run: Run) -> Iterator[Running]:
        with scope():
            if self._guard:
                self._guard.restore()
            own, stand_ins = self._own_arrays(), {}
            for slot, array, given in zip(self.slots, own, arrays, strict=True):
                if gets_a_copy(slot):
                    given = constant("_copy", given)
                elif given is not array and self._guard:
                    self._guard.watch([given])
                if given is not array:
                    stand_ins[id(array)] = array, given
            if stand_ins:
                stand_in(*zip(*stand_ins.values(), strict=True))
            if run.on_layer:
                own_call = {"": self.model} if run.hooks("") and isinstance(self.model, mx.gluon.Block) else {}
                _hook({**own_call, **self.layers()}, run.on_layer)
            forward = ForwardPass(self.slots, own, run, self._guard)
            forward.begin()
            before = [(path, block, dict(vars(block))) for path, block in self._blocks if path in self._stateful]
            yield Running(self.model, forward.state)
            if self._guard:
                self._state = forward.written_state()
                paths = tuple(path for path, block, old in before if _differ(vars(block), old))
                self._flagged = [i for i in self._state if self.slots[i].name.startswith(paths)]
                self._flagged += self._replaced(own)

    def _replaced(self, own: list[Array]) -> list[int]:
        """The parameters that got new arrays in the pass. A layer may do that once, to initialise itself."""
        replaced = [i for i, array in enumerate(self._own_arrays()) if array is not own[i]]
        for slot in (self.slots[i] for i in replaced):
            _replacements[slot.origin] = _replacements.get(slot.origin, 0) + 1
            if _replacements[slot.origin] > _PASSES_TO_INITIALISE:
                raise errors.UnsupportedError(
                    f"A parameter must keep its array through a pass, but every pass gives {slot.name!r} a new one, "
                    "by initialize, cast or reset_ctx. Do that before the call, or use set_data."
                )
        return replaced

    @contextmanager
    def guard(self, training: bool | None) -> Iterator[None]:
        """For running statistics and the copies on other contexts. The core preserves the rest."""
        with cleanup.Block():
            cleanup.later(vars(self).update, _guard=None, _state={}, _flagged=[])
            private.keep_arrays([slot.origin for slot in self.slots])
            self._guard = Guard(
                array
                for slot, own in zip(self.slots, self._own_arrays(), strict=True)
                for array in private.copies(slot.origin)
                if slot.role == "state" or array is not own
            )
            yield


def _differ(attributes: dict[str, Any], before: dict[str, Any]) -> bool:
    return len(attributes) != len(before) or not all(map(operator.is_, attributes.values(), before.values()))


def _hook(layers: Mapping[str, Any], on_layer: LayerHook) -> None:
    """Until the block ends, by a layer's first name. Gluon's own hooks cannot replace an output."""

    def forward(name: str, layer: Any, native: Callable[..., Any], *args: Any) -> Any:
        return on_layer(name, layer, args, native(*args))

    for name, layer in {id(layer): (name, layer) for name, layer in reversed(list(layers.items()))}.values():
        hooked = functools.partial(forward, name, layer, layer.forward)
        cleanup.later(_unhook, layer, hooked, vars(layer).get("forward"))
        vars(layer)["forward"] = hooked  # `setattr` would refuse another type.


def _unhook(layer: Any, hooked: Any, own: Any) -> None:
    if vars(layer).get("forward") is hooked and own is None:
        del vars(layer)["forward"]
    elif vars(layer).get("forward") is hooked:
        vars(layer)["forward"] = own
