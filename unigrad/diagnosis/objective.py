"""The loss as a function of NumPy arrays: the floating inputs, then the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from unigrad import arrays, nests
from unigrad.arguments import losses
from unigrad.arguments.selection import Wanted
from unigrad.call import Call
from unigrad.contract.backend import Arrays, Watch
from unigrad.diagnosis.inspectors import inspector_of
from unigrad.diagnosis.recording import input_names, to_host, weight_slots
from unigrad.errors import disconnected

Values = list[np.ndarray]

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "complex64": 2.0**-23}


class Objective:
    def __init__(self, call: Call, params: Any, seed: int) -> None:
        self._call, self._backend, self._seed = call, call.backend, seed
        inputs, slots = input_names(call), weight_slots(call.models, params)
        if not inputs and not slots:
            raise disconnected("something", "there is no floating input and no trainable parameter")
        self.names, self.inputs = [*inputs, *(call.models.slots[slot].name for slot in slots)], len(inputs)
        self._wanted, self._point = Wanted(tuple(inputs.values()), slots), call.point
        self._natives = self._point.take(self._wanted)
        self.start = [self._host(array) for array in self._natives]
        self.epsilon = max(_EPSILON.get(self._backend.dtype(array), 2.0**-52) for array in self._natives)
        self._weights: Values = self._slope_of_loss() if isinstance(call.loss, str) else []

    def _slope_of_loss(self) -> Values:
        """A named loss needs no check. As weights on the output, it rounds far less than as one float32 number."""
        call, backend = self._call, self._backend
        seen = call.loss_pass(self._point)[1]
        call.check_labels(seen)
        targets = call.data.targets.nest(self._point.leaves)

        def loss(outputs: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            return [losses.evaluate(backend, call.loss, outputs[0], targets, False)[0]], []

        assert seen.value
        pullback = backend.vjp(loss, [backend.detach(seen.value.output)], [], graph=False)
        return list(map(self._host, pullback.pull([backend.xp.ones_like(pullback.outputs[0])])))

    def _host(self, array: Any) -> np.ndarray:
        return to_host(self._backend, array).astype(complex if arrays.is_complex(self._backend, array) else float)

    def _native(self, value: np.ndarray, like: Any) -> Any:
        return self._backend.from_numpy(value, self._backend.dtype(like), like)

    def _outputs(self, primals: Arrays, values: Arrays) -> Arrays:
        call, own = self._call, callable(self._call.loss)
        outputs = (call.loss_pass if own else call.output_pass)(self._point.moved(self._wanted, primals, values))[0]
        if not self._weights:
            random, shapes = np.random.default_rng(self._seed + 1), map(self._backend.shape, outputs)
            self._weights = [np.ones(shape) if own else random.uniform(0.5, 1.5, shape) for shape in shapes]
        self.epsilon = max(self.epsilon, *(_EPSILON.get(self._backend.dtype(y), 0) for y in outputs))
        return outputs

    @contextmanager
    def _at(self, values: Values) -> Iterator[tuple[Arrays, Arrays]]:
        """The inputs and the parameters to run with."""
        moved = {i: self._native(x, self._natives[i]) for i, x in enumerate(values) if x is not self.start[i]}
        slots = [i for i in moved if i >= self.inputs]
        variables, stand_ins = [self._natives[i] for i in slots], [moved[i] for i in slots]
        with inspector_of(self._backend).substituting(variables, stand_ins) as given:
            moved.update(zip(slots, given, strict=True))
            natives = nests.replaced(self._natives, list(moved), moved.values())
            yield natives[: self.inputs], natives[self.inputs :]

    def value(self, values: Values) -> tuple[float, float]:
        """The objective, and the size of its rounding error."""
        with self._at(values) as point:
            outputs = [self._host(output).real for output in self._outputs(*point)]
        terms = np.concatenate([np.ravel(y * weights) for y, weights in zip(outputs, self._weights, strict=True)])
        return float(terms.sum()), self.epsilon * float(np.linalg.norm(terms))

    def gradient(self, values: Values) -> Values:
        def forward(primals: Arrays, own: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            return self._outputs(primals, own), []

        with self._at(values) as point:
            pullback = self._backend.vjp(forward, *point, graph=False)
            gradients = pullback.pull(list(map(self._native, self._weights, pullback.outputs)))
            return [np.zeros_like(x) if g is None else self._host(g) for g, x in zip(gradients, values, strict=True)]
