"""`jax.jit`, with the model's arrays as arguments."""

from typing import Any

import jax

from unigrad.contract.backend import Array, Arrays, Stage
from unigrad_jax import closures, fusions


class Compiled:
    """A closure that reads a bare array of the model as a constant either follows the model or keeps that one value.

    A single trace cannot tell which, so the first change of such an array brings a second trace.
    """

    def __init__(self, fn: Stage) -> None:
        self._fn = fn
        self._variables: Arrays = []
        self._first_found: dict[int, Array] = {}
        self._doubtful: list[int] = []
        self._jitted: Any = None

    def __call__(self, arrays: Arrays, variables: Arrays) -> Arrays:
        self._variables = variables
        if not self._jitted or any(variables[i] is not self._first_found[i] for i in self._doubtful):
            self._jitted = self._jit(list(arrays), list(variables))
        return self._jitted(list(arrays), list(variables))

    def _jit(self, *examples: Arrays) -> Any:
        step = fusions.Step()

        def prepared(arrays: Arrays, values: Arrays) -> Arrays:
            variables, found = self._variables, set()

            def follow(array: Array) -> Array:
                places = [i for i, variable in enumerate(variables) if variable is array]
                found.update(places)
                return values[places[0]]

            with closures.holding(fusions.tracing, step):
                results = closures.run(lambda own: own.operands(self._fn(arrays, values)), variables, values, follow)
            self._doubtful = [i for i in found if self._first_found.setdefault(i, variables[i]) is variables[i]]
            return results

        # On several devices JAX compiles again for each sharding, out of sight.
        if all(len(array.devices()) == 1 for group in examples for array in group):
            jitted = jax.jit(prepared)
            traced = jitted.trace(*examples)
            if not step.tapped and not fusions.has_faulty_fusion(traced.lower().compile().as_text()):
                return jitted
        return jax.jit(prepared, compiler_options=fusions.SAFE_OPTIONS)
