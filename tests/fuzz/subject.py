"""The model that unigrad is given, and the way from its names and arrays to the reference's keys and back."""

import numpy as np

import unigrad as ug
from tests.fuzz.cases import INPUT, draw_points
from tests.fuzz.framework import CLASSES
from tests.fuzz.losses import NEUTRAL


class Subject:
    def __init__(self, framework, case, rng):
        self.framework, self.case = framework, case
        self.model = framework.build(case, "float32")
        self.loss = (framework.losses if case.native_loss else NEUTRAL)[case.loss]
        parameters, state = framework.variables(self.model)
        shapes = [[framework.numpy(variable).shape for variable in own] for own in (parameters, state)]
        self.points = draw_points(case, *shapes, rng)
        self.load(self.points[0])

        # The weights are random, so their values tell which name is whose.
        names = {framework.numpy(value).tobytes(): name for name, value in ug.parameters(self.model).items()}
        self.names = [names[self.points[0].values[key].tobytes()] for key in range(len(parameters))]
        self.head = next(key for key, shape in enumerate(shapes[0]) if sorted(shape) == [CLASSES, case.width])
        share = rng.choice([0, 0, 0.4])
        self.trainable = list(range(len(parameters)))
        for key, parameter in enumerate(parameters):
            if key != self.head and rng.random() < share and framework.freeze(parameter):
                self.trainable.remove(key)

    def _variables(self):
        parameters, state = self.framework.variables(self.model)
        return parameters + state

    def load(self, point):
        for key, variable in enumerate(self._variables()):
            self.framework.assign(variable, point.values[key])

    def snapshot(self, data):
        """All that a call on `data` must leave as it was."""
        inputs, targets = data
        return {
            "weights": [self.framework.numpy(variable).tobytes() for variable in self._variables()],
            "variables": [id(variable) for variable in self._variables()],
            "flags": self.framework.flags(self.model),
            "data": [self.numpy(array).tobytes() for array in (*inputs, targets) if array is not None],
        }

    def data(self, point, start, stop, convert):
        x, ids, targets = (
            None if array is None else convert(array[start:stop].copy())
            for array in (point.values[INPUT], point.ids, point.targets)
        )
        return (x, ids), targets

    def numpy(self, array):
        return array if isinstance(array, np.ndarray | np.generic) else self.framework.numpy(array)

    def named(self, arrays):
        return {self.names[key] if isinstance(key, int) else key: own for key, own in arrays.items()}

    def read(self, arrays):
        arrays = {name: self.numpy(own) for name, own in arrays.items()}
        assert all(own.dtype == "float32" for own in arrays.values()), "the result is not in float32"
        return arrays
