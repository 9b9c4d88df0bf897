"""One pass of a model, with every layer's input, output and gradient brought to NumPy."""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unigrad import arrays, nests
from unigrad.arguments.inputs import is_number
from unigrad.arguments.models import Models
from unigrad.arguments.selection import Wanted, select_params
from unigrad.call import Call
from unigrad.contract.backend import Array, Arrays, Backend, Watch
from unigrad.diagnosis.flow import Flow, History
from unigrad.diagnosis.inspectors import describer_of, inspector_of
from unigrad.diagnosis.patching import patched
from unigrad.point import Point

Key = tuple[str, int]  # A layer's name, and which of its calls.
Change = Callable[[Backend, Array], Array]
Weigh = Callable[[list[np.ndarray]], list[np.ndarray]]  # From the outputs to their cotangents.


@dataclass(eq=False)
class Visit:
    """One call of a layer. The arrays are missing if it ran inside a transform that lets nothing out."""

    name: str
    turn: int
    layer: Any
    input: Any = None
    outputs: list[Any] = field(default_factory=list)  # The floating ones, the main one first.
    gradients: list[np.ndarray | None] = field(default_factory=list)
    history: History = field(default_factory=History)
    mark: int = 0
    cuts_before: int = 0

    def numbered(self, name: str) -> str:
        return f"{name} (call {self.turn + 1})" if self.turn else name


@dataclass
class Recording:
    models: Models
    visits: list[Visit] = field(default_factory=list)
    outputs: list[np.ndarray] = field(default_factory=list)  # The floating ones.
    integer_outputs: list[np.ndarray] = field(default_factory=list)  # Booleans too.
    loss: np.ndarray | None = None
    dtypes: set[str] = field(default_factory=set)
    inputs: dict[str, np.ndarray] = field(default_factory=dict)  # The floating ones, by name.
    input_gradients: dict[str, np.ndarray | None] = field(default_factory=dict)
    gradients: dict[int, np.ndarray | None] = field(default_factory=dict)  # By slot.
    marks: dict[Hashable, int] = field(default_factory=dict)  # In the flow, by input name and by slot.
    flow: Flow | None = None


def input_names(call: Call) -> dict[str, int]:
    """The floating inputs, and their places among the call's leaves. Python floats become arrays."""
    data, names = call.data, {}
    for place, path in enumerate(data.inputs.structure.paths()):
        if is_number(data.leaves[place]):
            data.leaves[place] = data.native(data.leaves[place])
        if arrays.is_inexact(call.backend, data.leaves[place]):
            names[" ".join(["input", *map(str, path)])] = place
    return names


def weight_slots(models: Models, params: Any, frozen: bool = False) -> tuple[int, ...]:
    if params is not None:
        return select_params(models, params).slots
    return tuple(
        i for i, slot in enumerate(models.slots) if slot.role == "weight" or (frozen and slot.role == "frozen")
    )


def to_host(backend: Backend, array: Array | None) -> Any:
    return None if array is None else np.array(backend.to_numpy(array))


class Recorder:
    """Makes one `Recording`. `changes` replace layers' main outputs; `unfuse` sees them before a fused activation."""

    def __init__(
        self, call: Call, *, changes: Mapping[Key, Change] | None = None, unfuse: bool = False, follow: bool = False
    ) -> None:
        self._call, self._backend, self._inspector = call, call.backend, inspector_of(call.backend)
        self._changes, self._unfuse = changes or {}, unfuse
        self._flow = Flow(self._inspector.libraries) if follow else None
        self.recording = Recording(call.models, flow=self._flow)
        self.level: Hashable = None
        self._turns: Counter[str] = Counter()
        self._unfinished: dict[str, Visit] = {}
        self._packer = nests.Packer(call.backend)
        self._watch: Watch = lambda array: array

    def forward(self) -> Recording:
        with self._call.backend.scope(False):
            self._unpack(self._pass(self._call.point, nullcontext)[1])
        return self.recording

    def backward(
        self,
        slots: tuple[int, ...],
        weigh: Weigh | None = None,
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Recording:
        """`weigh` takes the place of a loss. `around` is held around the forward pass."""
        call, backend, recording = self._call, self._backend, self.recording
        names = input_names(call)
        wanted, point = Wanted(tuple(names.values()), slots), call.point
        recording.inputs = {name: to_host(backend, point.leaves[place]) for name, place in names.items()}

        def forward(primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            self._watch = watch
            if self._flow:
                for key, array in zip([*names, *slots], [*primals, *values], strict=True):
                    recording.marks[key] = self._flow.mark(self._inspector.aliases(array))
            return self._pass(point.moved(wanted, primals, values), around, with_loss=weigh is None)

        pullback = backend.vjp(forward, point.primals(wanted), point.variables(wanted), graph=False, watching=True)
        self._unpack(pullback.aux)
        weights = weigh(recording.outputs) if weigh else [np.ones(backend.shape(pullback.outputs[0]))]
        cotangents = [
            backend.from_numpy(w, backend.dtype(y), y) for w, y in zip(weights, pullback.outputs, strict=True)
        ]
        gradients = (to_host(backend, gradient) for gradient in pullback.pull(list(cotangents)))
        recording.input_gradients = {name: next(gradients) for name in names}
        recording.gradients = {slot: next(gradients) for slot in slots}
        for visit in recording.visits:
            visit.gradients = [next(gradients) for _ in visit.outputs]
        return recording

    def _pass(
        self, point: Point, around: Callable[[], AbstractContextManager[Any]], with_loss: bool = False
    ) -> tuple[Arrays, Arrays]:
        call, visits = self._call, self.recording.visits
        with ExitStack() as stack:
            if self._flow:
                stack.enter_context(self._inspector.following(self._flow))
            self.level = self._inspector.level()
            stack.enter_context(around())
            for name, layer in call.models.layers().items() if self._unfuse else ():
                if place := describer_of(self._backend, layer).fused_activation(layer):
                    stack.enter_context(patched(*place, self._before(name, layer, getattr(*place))))
            objective, seen = (call.loss_pass if with_loss else call.output_pass)(point, self.on_layer)
        call.check_labels(seen)
        assert seen.value
        leaves = nests.flatten(seen.value.output, self._backend)[0]
        outputs, integers = list(filter(self._is_float, leaves)), list(filter(self._is_integer, leaves))
        by_layer = [(visit.input, visit.outputs) for visit in visits]
        return objective, self._packer.pack((seen.value.loss, outputs, integers, by_layer))

    def _unpack(self, aux: Arrays) -> None:
        backend, recording = self._backend, self.recording
        recording.dtypes = {backend.dtype(array) for array in aux if self._is_float(array)}
        found = self._packer.unpack([to_host(backend, array) for array in aux])
        recording.loss, recording.outputs, recording.integer_outputs, seen = found
        for visit, (given, outputs) in zip(recording.visits, seen, strict=True):
            visit.input, visit.outputs = given, outputs

    def _before(self, name: str, layer: Any, activation: Callable[..., Any]) -> Callable[..., Any]:
        thread = threading.get_ident()

        @functools.wraps(activation)
        def watched(output: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and name not in self._unfinished:
                output = self.on_layer(name, layer, (), output)
                self._unfinished[name] = self.recording.visits[-1]
            return activation(output, *args, **kwargs)

        return watched

    def on_layer(self, name: str, layer: Any, args: tuple[Any, ...], output: Any) -> Any:
        finished = self._unfinished.pop(name, None)
        visit = finished or Visit(name, self._turns[name], layer)
        if not finished:
            self._turns[name] += 1
            self.recording.visits.append(visit)
        if self._inspector.level() != self.level:
            return output
        with self._flow.unseen() if self._flow else nullcontext():
            # A layer that works in place has overwritten its input.
            if args and self._is_float(args[0]) and args[0] is not output and not self._flow:
                visit.input = self._backend.protect(args[0], False)
            return output if finished else self._caught(visit, output)

    def _caught(self, visit: Visit, output: Any) -> Any:
        backend = self._backend
        leaves, structure = nests.flatten(output, backend)
        places = [i for i, leaf in enumerate(leaves) if self._is_float(leaf)]
        if not places:
            return output
        places.sort(key=lambda i: -len(backend.shape(leaves[i])))
        before = [leaves[i] for i in places]
        if change := self._changes.get((visit.name, visit.turn)):
            leaves[places[0]] = change(backend, leaves[places[0]])
        visit.outputs = [self._watch(leaves[i]) for i in places]
        after = [backend.protect(array, True) for array in visit.outputs]  # The model may write to them.
        if flow := self._flow:
            visit.history = flow.history(alias for array in before for alias in self._inspector.aliases(array))
            visit.cuts_before = len(flow.places)
            if visit.history.marks:
                visit.mark = flow.mark(after, visit.history)
            else:
                flow.set(after, visit.history)
        return structure.unflatten(nests.replaced(leaves, places, after))

    def _is_float(self, value: Any) -> bool:
        return arrays.is_inexact(self._backend, value)

    def _is_integer(self, value: Any) -> bool:
        return self._backend.is_array(value) and self._backend.dtype(value).startswith(("int", "uint", "bool"))
