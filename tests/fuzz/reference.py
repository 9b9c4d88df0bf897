"""The right values: the framework's own reverse mode, on twins of the model that unigrad never sees."""

import functools
from typing import NamedTuple

import numpy as np

from tests.fuzz.cases import INPUT
from tests.fuzz.framework import Trait
from tests.fuzz.losses import LOSSES

# For central differences in float64, along a direction as large as the values. It is float32's rounding, so a
# difference crosses a kink only where rounding could too, and its own error is far below float32's.
STEP = 2.0**-24


class Pass(NamedTuple):
    output: np.ndarray
    loss: np.ndarray
    grads: dict


class Twins:
    """One twin for each dtype, built when first needed."""

    def __init__(self, framework, case):
        self.framework, self.case = framework, case
        self._model = functools.cache(lambda dtype: framework.build(case._replace(twin=True), dtype))
        self._loaded = {}

    def vjp(self, point, dtype, start, stop):
        framework, model = self.framework, self._model(dtype)
        parameters, state = framework.variables(model)
        if self._loaded.get(dtype) is not point or self.case.has(Trait.WRITES | Trait.BATCH_STATISTICS):
            for key, variable in enumerate(parameters + state):
                framework.assign(variable, point.values[key].astype(dtype))
            self._loaded[dtype] = point
        x = point.values[INPUT][start:stop].astype(dtype)
        output, pull = framework.vjp(model, x, point.ids[start:stop], self.case.training)
        assert output.dtype == dtype, f"the twin computes in {output.dtype}, not {dtype}"
        primals = {INPUT: x} | {key: point.values[key] for key in range(len(parameters))}

        def pullback(cotangent):
            pairs = zip(primals.items(), pull(cotangent.astype(dtype)), strict=True)
            return {key: np.zeros(x.shape) if g is None else g.astype("float64") for (key, x), g in pairs}

        return output, pullback


class Reference:
    """Native passes at one point, in one dtype. What is computed from their results is in float64."""

    def __init__(self, twins, point, dtype, jiggle=np.asarray):
        self.twins, self.point, self.dtype, self._jiggle = twins, point, dtype, jiggle
        self.gradient, self.jacobian = functools.cache(self._gradient), functools.cache(self._jacobian)

    def vjp(self, start, stop):
        output, pull = self.twins.vjp(self.point, self.dtype, start, stop)
        if not self.twins.case.pairs:
            return output, pull
        # Each half rounds by itself. Equal halves would cancel exactly here, and not in a sum of another order.
        first, second = np.split(self._jiggle(output), 2)
        return first - second, lambda cotangent: pull(self._jiggle(np.concatenate([cotangent, -cotangent])))

    def _gradient(self, start, stop):
        output, pull = self.vjp(start, stop)
        targets = None if self.point.targets is None else self.point.targets[start:stop]
        case = self.twins.case
        loss, cotangent = LOSSES[case.loss].formula(output, targets)
        if self.dtype == "float32" and case.native_loss:
            native = self.twins.framework.rounded_cotangent(case, output, targets)
            cotangent = cotangent if native is None else native
        return Pass(output, loss, pull(cotangent))

    def _jacobian(self, start, stop):
        output, pull = self.vjp(start, stop)
        rows = stacked([pull(basis.reshape(output.shape)) for basis in np.eye(output.size)])
        return {key: own.reshape(output.shape + own.shape[1:]) for key, own in rows.items()}

    def rows(self, start, stop):
        return stacked([self.gradient(i, i + 1).grads for i in range(start, stop)])

    def moved(self, direction, step):
        values = {key: own.astype("float64") for key, own in self.point.values.items()}
        for key, own in direction.items():
            values[key][tuple(map(slice, own.shape))] += step * own.astype("float64")  # The batch is a part of `x`.
        return Reference(self.twins, self.point._replace(values=values), "float64")

    def hvp(self, size, vector):
        """Central differences of the native gradient, since native second derivatives are often missing or wrong."""
        after, before = (self.moved(vector, step).gradient(0, size).grads for step in (STEP, -STEP))
        product = {key: (after[key] - before[key]) / (2 * STEP) for key in after}
        if self.dtype == "float64":
            return product
        # Differences are useless in float32, so the product gets the relative error of the float32 gradient.
        exact, rounded = {key: (after[key] + before[key]) / 2 for key in after}, self.gradient(0, size).grads
        overall = _largest(*product.values()) / _largest(*exact.values())
        for key, own in product.items():
            error = rounded[key] - exact[key]
            own += error * max(overall, _largest(own) / _largest(exact[key], error))
        return product

    def jiggled(self, rng):
        """The float32 loop with every value moved to a neighbouring float, so that each rounding falls anew."""

        def jiggle(array):
            return np.nextafter(np.float32(array), rng.choice(np.float32([-np.inf, np.inf]), array.shape))

        values = {key: jiggle(own) for key, own in self.point.values.items()}
        return Reference(self.twins, self.point._replace(values=values), "float32", jiggle)

    def check_slope(self, size, direction):
        """Holds the native gradient itself against central differences of the loss."""
        at = self.gradient(0, size)
        terms = np.concatenate([(at.grads[key] * own).ravel() for key, own in direction.items()])
        slopes = []
        for step in (STEP, STEP / 16):  # The second is for a kink within the first.
            after, before = (self.moved(direction, own).gradient(0, size).loss for own in (step, -step))
            slopes.append((after - before) / (2 * step))
            rounding = 64 * np.finfo("float64").eps * abs(at.loss) / step
            if abs(slopes[-1] - terms.sum()) <= 1e-5 * np.abs(terms).sum() + rounding:
                return
        raise AssertionError(f"the native slope is {terms.sum():.9g}, and finite differences give {slopes}")


def stacked(rows):
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}


def _largest(*arrays):
    return max(np.finfo("float32").tiny, *(np.abs(own).max() for own in arrays))
