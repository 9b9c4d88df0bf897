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
    cotangent: np.ndarray
    grads: dict


class Twins:
    """One twin for each dtype, built when first needed."""

    def __init__(self, framework, case):
        self.framework, self.case = framework, case
        self._model = functools.cache(lambda dtype: framework.build(case._replace(twin=True), dtype))
        self._loaded = {}

    def _arguments(self, point, dtype, start, stop):
        """For a pass at this point, and the values that it has gradients for."""
        framework, model = self.framework, self._model(dtype)
        parameters, state = framework.variables(model)
        if self._loaded.get(dtype) is not point or self.case.has(Trait.WRITES | Trait.BATCH_STATISTICS):
            for key, variable in enumerate(parameters + state):
                framework.assign(variable, point.values[key].astype(dtype))
            self._loaded[dtype] = point
        x = point.values[INPUT][start:stop].astype(dtype)
        primals = {INPUT: x} | {key: point.values[key] for key in range(len(parameters))}
        return (model, x, point.ids[start:stop], self.case.training), primals

    def vjp(self, point, dtype, start, stop):
        arguments, primals = self._arguments(point, dtype, start, stop)
        output, pull = self.framework.vjp(*arguments)
        assert output.dtype == dtype, f"the twin computes in {output.dtype}, not {dtype}"

        def pullback(cotangent):
            pairs = zip(primals.items(), pull(cotangent.astype(dtype)), strict=True)
            return {key: np.zeros(x.shape) if g is None else g.astype("float64") for (key, x), g in pairs}

        return output, pullback

    def second_order_error(self, point, size, cotangent, vector):
        """What float32 loses in the native second derivative, by key, and in the output's tangent.

        A wrong rule is as wrong in float64, so it cancels and loosens no tolerance.
        """
        cotangent, results = np.concatenate([cotangent, -cotangent]) if self.case.pairs else cotangent, []
        for dtype in ("float32", "float64"):
            arguments, primals = self._arguments(point, dtype, 0, size)
            direction = [vector.get(key, np.zeros_like(x)).astype(dtype) for key, x in primals.items()]
            results.append(self.framework.second_derivative(*arguments, cotangent.astype(dtype), direction))
        if None in results:
            return dict.fromkeys(primals, 0), 0
        *errors, tangent = (rounded - exact for rounded, exact in zip(*results, strict=True))
        return dict(zip(primals, errors, strict=True)), np.subtract(
            *np.split(tangent, 2)
        ) if self.case.pairs else tangent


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

    def _targets(self, start, stop):
        return None if self.point.targets is None else self.point.targets[start:stop]

    def _gradient(self, start, stop):
        output, pull = self.vjp(start, stop)
        case, targets = self.twins.case, self._targets(start, stop)
        loss, cotangent = LOSSES[case.loss].formula(output, targets)
        if self.dtype == "float32" and case.native_loss:
            native = self.twins.framework.rounded_cotangent(case, output, targets)
            cotangent = cotangent if native is None else native
        return Pass(output, loss, cotangent, pull(cotangent))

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
        ahead, behind = (self.moved(vector, step).gradient(0, size) for step in (STEP, -STEP))
        after, before = ahead.grads, behind.grads
        product = {key: (after[key] - before[key]) / (2 * STEP) for key in after}
        if self.dtype == "float64":
            return product
        # Differences are useless in float32, so the product gets the relative error of the float32 gradient.
        exact, rounded = {key: (after[key] + before[key]) / 2 for key in after}, self.gradient(0, size).grads
        overall = _largest(*product.values()) / _largest(*exact.values())
        for key, own in product.items():
            error = rounded[key] - exact[key]
            own += error * max(overall, _largest(own) / _largest(exact[key], error))
        # To that come the errors of the model's curvature, and of the output's tangent on its way through the loss.
        lost, tangent_error = self.twins.second_order_error(self.point, size, ahead.cotangent, vector)
        loss = LOSSES[self.twins.case.loss]
        cotangent = loss.formula(ahead.output + tangent_error, self._targets(0, size))[1] - ahead.cotangent
        if loss.saturates:  # Its curvature keeps the error of `p`, however small that is: a rounding, or the kernel's.
            own = self.gradient(0, size)
            kernel = size * np.abs(own.cotangent - loss.formula(own.output, self._targets(0, size))[1])
            cotangent += (np.finfo("float32").eps + kernel) * (ahead.output - behind.output) / (2 * STEP * size)
        pulled = self.vjp(0, size)[1](cotangent)
        return {key: own + lost[key] + pulled[key] for key, own in product.items()}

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
