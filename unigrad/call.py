"""One public call: its arguments made sense of, its forward pass, and the promises that hold around it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from unigrad import arrays, cleanup, nests, rollback
from unigrad.arguments import losses, masks
from unigrad.arguments.dispatch import choose_backend
from unigrad.arguments.inputs import Data
from unigrad.arguments.layers import LayerCapture
from unigrad.arguments.models import Models
from unigrad.arguments.selection import Wanted
from unigrad.contract.backend import Array, Arrays, Backend, Gradients
from unigrad.contract.module import LayerHook, Run
from unigrad.errors import ArgumentTypeError, UnigradError, check_choice, disconnected
from unigrad.grads import Grads, Source, Value
from unigrad.point import Point
from unigrad.prepared.cache import Prepared, Trail, Watched
from unigrad.provisional import Provisional

_inside_call: ContextVar[bool] = ContextVar("inside_call", default=False)
is_nested = _inside_call.get


class Layout:
    """Where the floating arrays stand in a model's output."""

    def __init__(self, structure: nests.Structure, positions: list[int]) -> None:
        self.structure, self.positions = structure, positions

    def nest(self, values: Sequence[Any]) -> Any:
        return self.structure.unflatten(nests.replaced([None] * self.structure.size, self.positions, values))


class Seen(NamedTuple):
    """What a forward pass leaves for the end of the call."""

    value: Value | None
    state: dict[int, Array]  # To be written to the model.
    classes: int | None = None  # Set while the labels are unchecked.
    layout: Layout | None = None


class Call:
    """A context manager around the work of a public call. `vector` is a cotangent, a tangent or a second batch."""

    def __init__(
        self, model: Any, inputs: Any, targets: Any = None, *, loss: Any = None, vector: Any = None,
        output: str | None = None, training: bool | None = None, update_state: bool = False,
        with_value: bool = False, create_graph: bool = False, backend: str | None = None,
    ) -> None:  # fmt: skip
        self.prepared: Prepared | None
        self.prepared, self.trail = model if isinstance(model, Watched) else (None, Trail())
        self._model = self.prepared.model if self.prepared else model
        if not callable(self._model):
            raise ArgumentTypeError(
                f"The model must be callable, got a value of type {type(self._model).__name__}. "
                "For a nest of weights or models, pass ug.Functional(fn, params)."
            )
        check_choice("training", training, (None, True, False))
        self.backend = choose_backend(backend, self._model, inputs, targets, vector)
        self._given_loss = loss
        self.loss = losses.resolve(loss, targets is not None)
        self.data = self._data(inputs, targets, vector)
        self.output, self.training = output, training
        self.update_state, self.with_value, self._create_graph = update_state, with_value, create_graph
        self._provisional: list[Provisional] | None = None  # While a step is being compiled.

    def __enter__(self) -> Call:
        self._enclosed = _inside_call.get() or self.backend.transforming()
        self.graph = self._create_graph or self._enclosed
        self._guards: cleanup.Block | None = None
        self._block = cleanup.Block()
        self._block.__enter__()
        try:
            self._bind()
        except BaseException:
            self._block.__exit__()
            raise
        return self

    def _bind(self) -> None:
        backend, data = self.backend, self.data
        cleanup.enter(backend.scope(False))
        cleanup.later(_inside_call.set, _inside_call.get())
        _inside_call.set(True)
        self._adapt()
        if self.models.has_host_doubles:
            cleanup.enter(backend.scope(True))
            self._adapt()
        first_input = data.like
        unbuilt = next((module.unbuilt_dtype for module in self.models.modules if module.unbuilt), None)
        if data.choose_dtype(self._arrays, unbuilt):
            cleanup.enter(backend.scope(True))
            self.trail.plain = False
        if data.like is not None:
            cleanup.enter(backend.beside(data.like if first_input is None else first_input))
        self._convert()
        # In the caller's own trace a layer cannot initialise itself for good.
        self._enclosed = self._enclosed or not all(map(backend.is_concrete, filter(backend.is_array, data.leaves[:1])))
        if unbuilt:
            self._build()
        self.models.check_flags(self.training, self.update_state)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._unguard()
            if isinstance(error, rollback.FirstWrite):
                rollback.initialise(self.models, self._trial, error)
        finally:
            self._block.__exit__()
        native = isinstance(error, Exception) and not isinstance(error, UnigradError)
        if native and (translated := self.backend.translate(error)):  # type: ignore[arg-type]
            raise translated from error

    def on(self, inputs: Any, targets: Any) -> Call:
        """This call on a second batch, within its `with` block."""
        choose_backend(self.backend.name, self._model, inputs, targets)
        losses.resolve(self._given_loss, targets is not None)
        self.guard()
        other = copy.copy(self)
        other.data = self._data(inputs, targets, None)
        other.data.choose_dtype(self._arrays)
        other._convert()
        return other

    def _data(self, inputs: Any, targets: Any, vector: Any) -> Data:
        if isinstance(self.loss, str) and isinstance(targets, list | int | float | np.integer):
            targets = np.asarray(targets)
        return Data(self.backend, inputs, targets, vector)

    def _convert(self) -> None:
        data = self.data
        self.trail.plain &= not any(isinstance(leaf, np.ndarray | np.generic) for leaf in data.leaves)
        self.trail.plain &= not data.masks
        data.convert(self.graph)
        self._labels = losses.read_labels(self.backend, self.loss, data.targets.nest(data.leaves))
        self.all_count = self._labels is not None and self._labels.all_count

    def _adapt(self) -> None:
        adapt = self.prepared.adapt if self.prepared else Models
        self.models = adapt(self.backend, self._model, self.data.like)
        self._arrays = self.models.read()

    def _build(self) -> None:
        """Lazy layers make their weights in a first pass."""
        written = self._trial(self._arrays)
        self._adapt()
        if written and all(map(self.backend.is_concrete, written.values())):
            rollback.initialise(self.models, self._trial, rollback.FirstWrite(written, written))
            self._adapt()
        self.data.choose_dtype(self._arrays)

    def _trial(self, arrays: Arrays) -> rollback.Written:
        """What a plain pass on the whole batch would change."""
        self.guard()
        try:
            self._run(Point(self.data.leaves, arrays), None, "ignore")
            return self._rollback.written(arrays)
        finally:
            self._unguard()

    @property
    def point(self) -> Point:
        return Point(self.data.leaves, self._arrays)

    def guard(self) -> None:
        """Protect the model from here to `finish`. A compiled step runs none of its code, and is spared this."""
        if not self._guards:
            self._guards, self.trail.plain = cleanup.Block(), False
            self._guards.__enter__()
            for module in self.models.modules:
                cleanup.enter(module.guard(self.training))
            self._rollback = rollback.Rollback(self.models, self._arrays, self.graph)

    def _unguard(self) -> None:
        guards, self._guards = self._guards, None
        if guards:
            guards.__exit__()

    def staged(self, fn: Callable[..., Any], point: Point, *static: Hashable) -> Any:
        """`fn(self, point, *static)`, compiled if the call is prepared. It returns a nest of arrays."""

        def run(point: Point, provisional: list[Provisional] | None = None) -> Any:
            # A guard must not outlast the trace that it began in. A compiler may also trace again for a later call.
            traced_guard = not self._guards and provisional is not None
            self.guard()
            self._provisional = provisional
            try:
                return fn(self, point, *static)
            finally:
                self._provisional = None
                if traced_guard:
                    self._unguard()

        if not self.prepared or self.graph:
            return run(point)
        data = self.data
        key = (fn, static, data.inputs, data.targets, data.masks, data.vector, tuple(data.axes), self.all_count)
        return self.prepared.run(
            (*key, self.output, self.training, self.update_state, self.with_value),
            self._given_loss,
            run,
            point,
            self.trail,
        )

    def settled(self, provisional: Provisional) -> Arrays:
        """Its results, or the right ones. A step is compiled without that branch, and takes it after each run."""
        if self._provisional is None:
            return provisional.settled(self.backend)
        self._provisional.append(provisional)
        return provisional.results

    # Forward passes. Each returns the arrays to differentiate, and what else it saw.

    def loss_pass(self, point: Point, on_layer: LayerHook | None = None) -> tuple[Arrays, Seen]:
        output, state = self._run(point, on_layer)
        targets = self.data.targets
        own = self._protected(point.leaves[targets.start : targets.stop]) if callable(self.loss) else None
        given = targets.nest(point.leaves) if own is None else targets.structure.unflatten(own)
        loss, classes = losses.evaluate(self.backend, self.loss, output, given, self.all_count)
        return [loss], Seen(Value(loss, output) if self.with_value else None, state, classes)

    def output_pass(self, point: Point, on_layer: LayerHook | None = None) -> tuple[Arrays, Seen]:
        output, state = self._run(point, on_layer)
        leaves, structure = nests.flatten(output, self.backend)
        positions = [i for i, leaf in enumerate(leaves) if arrays.is_inexact(self.backend, leaf)]
        if not positions:
            got = arrays.describe(self.backend, output)
            raise disconnected("what was asked for", f"the output has no floating array; it is {got}")
        seen = Seen(Value(None, output) if self.with_value else None, state, None, Layout(structure, positions))
        return [leaves[i] for i in positions], seen

    def _run(self, point: Point, on_layer: LayerHook | None, on_write: str = "") -> tuple[Any, dict[int, Array]]:
        capture = None if self.output is None else LayerCapture(self.models, [self.output])

        def forward(observed: bool) -> tuple[Any, dict[int, Array]]:
            inputs = self._protected(point.leaves[: self.data.inputs.stop])
            if self.data.masks:
                masks.attach(self.backend, inputs, self.data.masks.nest(point.leaves))
            hook = (capture or on_layer) if observed else None
            # A model in a `Functional` can be chosen like a layer.
            run = Run(self.training, point.sample, hook, self.update_state, isinstance(hook, LayerCapture))
            return self.models.run(point.arrays, run, *self.data.arguments(inputs))

        output, state = self._rollback.run(forward, on_write or ("rewind" if self._enclosed else "restart"))
        if capture:
            (output,) = capture.activations().values()
        slots = self.models.slots
        return output, {i: value for i, value in state.items() if self.update_state or slots[i].role == "random"}

    def _protected(self, leaves: list[Any]) -> list[Any]:
        backend = self.backend
        return [backend.protect(leaf, True) if backend.is_array(leaf) else leaf for leaf in leaves]

    # Results

    def deliver(self, results: Arrays) -> Arrays:
        """Arrays as the caller gets them."""
        backend = self.backend
        given, results = results, backend.release(results, self.graph)
        if self.prepared:
            self.trail.delivered += zip(given, results, strict=True)
        if self.data.from_host and not self.graph and all(map(backend.is_concrete, results)):
            return [np.require(backend.to_numpy(result), requirements="W") for result in results]
        return results

    def filled(self, wanted: Wanted, gradients: Gradients, lead: tuple[int, ...] = ()) -> Arrays:
        """Zeros for what is not reached. A result that keeps its graph gets a path to what it is the gradient of."""
        backend, results = self.backend, []
        for gradient, primal in zip(gradients, self.point.take(wanted), strict=True):
            if gradient is None:
                gradient = (
                    arrays.zeros(backend, lead + backend.shape(primal), primal)
                    if lead
                    else backend.xp.zeros_like(primal)
                )
            results.append(arrays.linked(backend, gradient, primal) if self.graph else gradient)
        return results

    def shaped(self, wanted: Wanted, gradients: Gradients, lead: tuple[int, ...] = (), **details: Any) -> Any:
        """One gradient for each wanted array, as a `Grads` or nested like the inputs."""
        results = self.deliver(self.filled(wanted, gradients, lead))
        if not wanted.slots:
            return wanted.nest(results)
        return self.grads(wanted, results, [gradient is not None for gradient in gradients], len(lead), **details)

    def grads(
        self, wanted: Wanted, results: Arrays, reached: Sequence[bool], leading: int,
        method: str | None = None, sample_norms: Array | None = None,
    ) -> Grads:  # fmt: skip
        names = [self.models.slots[i].name for i in wanted.slots]
        unused = tuple(name for name, hit in zip(names, reached, strict=True) if not hit)
        source = Source(self.models, leading, unused, method)
        return self.backend.wrap_grads(Grads(zip(names, results, strict=True), source, sample_norms))

    def check_labels(self, seen: Seen) -> None:
        if seen.classes is not None and self._labels:
            self._labels.check(seen.classes)
            self.trail.classes = seen.classes

    def verify(self, check: Callable[[Backend, Array], None], array: Array) -> None:
        """Check a result's values, if they can be read."""
        if self.backend.is_concrete(array):
            check(self.backend, array)
            self.trail.checks.append((check, array))

    def finish(self, result: Any, seen: Seen) -> Any:
        """The last step of a call, once nothing else can fail: keep the state, and add the value."""
        backend = self.backend
        self.check_labels(seen)
        self._unguard()
        self.trail.plain &= not (seen.state or self.with_value or self.graph)
        if seen.state:
            state = backend.release(list(seen.state.values()), False)
            self.models.write(dict(zip(seen.state, state, strict=True)), mutable_only=True)
        if self.prepared and self.trail.plain:
            self.trail.call = self
        if not self.with_value:
            return result
        # An output may be a view of a weight.
        return nests.map_arrays(backend, lambda seen: self.deliver(self._protected(seen)), seen.value), result
