"""Reverse and forward mode, eagerly, so that a model may branch on values as it may under `jax.grad`."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays, Differentiable, Gradients, Pullback, Watch
from unigrad.errors import Defeated
from unigrad_jax import closures, jaxprs, private, sharding

NO_REVERSE_LOOP = "Reverse-mode differentiation does not work for lax.while_loop"
_STEPS = frozenset({primitives.round_p, primitives.sign_p, primitives.floor_p, primitives.ceil_p})
PROBE = np.zeros((), np.float32)  # See `closures.probing`.


def _call(
    fn: Differentiable, primals: Arrays, variables: Arrays, values: Arrays, watch: Watch, on_bare: closures.OnBare
) -> tuple[Arrays, Arrays]:
    if not variables:
        outputs, aux = fn(primals, values, watch)
        return list(outputs), list(aux)

    def substituted(substitution: closures.Substitution) -> tuple[Arrays, Arrays]:
        outputs, aux = fn(primals, values, watch)
        return substitution.operands(outputs), list(aux)

    return closures.run(substituted, variables, values, on_bare)


def _conjugate(array: Array) -> Array:
    """JAX's pullback is the transpose; torch's, which unigrad follows, is the conjugate transpose."""
    return jnp.conj(array) if array.dtype.kind == "c" else array


class JaxPullback(Pullback):
    def __init__(self, fn: Differentiable, primals: Arrays, variables: Arrays, watching: bool = False) -> None:
        self._fn, self._primals, self._variables, self._watching = fn, list(primals), list(variables), watching
        self._watcher = _Watcher()
        self.outputs, self._pull, self.aux = self._record(fn)

    def _record(self, fn: Differentiable) -> Any:
        def forward(primals: Arrays, values: Arrays, probe: Array | None, anchor: Array | None) -> Any:
            return _call(fn, primals, self._variables, values, self._watcher.start(anchor), closures.probing(probe))

        probe, anchor = PROBE if self._variables else None, jnp.zeros(()) if self._watching else None
        with cleanup.Block():
            if self._watching and self._variables:  # Such a pass is recorded, so `closures.run` must not repeat it.
                private.disable_jit()
            return jax.vjp(forward, self._primals, self._variables, probe, anchor, has_aux=True)

    def reached(self, wanted: Sequence[bool]) -> list[bool]:
        linear, constant = private.linear_part(self._pull)
        live = [asked for asked, left_out in zip(wanted, constant, strict=True) if not left_out]
        count, needed = len(self._primals) + len(self._variables), jaxprs.needed_inputs(linear, live)
        # Residuals may come first, and the probe and the anchor come last.
        needed = needed[len(needed) - count - bool(self._variables) - self._watching :]
        if self._variables and needed[count]:
            raise closures.ambiguous()
        return needed[:count]

    def pull(self, cotangents: Gradients) -> Gradients:
        wanted = [
            cotangent is not None and jnp.issubdtype(output.dtype, jnp.inexact)
            for cotangent, output in zip(cotangents, self.outputs, strict=True)
        ]
        seeds = [
            _seed(cotangent, output) if asked else private.no_cotangent(output)
            for cotangent, output, asked in zip(cotangents, self.outputs, wanted, strict=True)
        ]
        reached = self.reached(wanted)
        try:
            primals, variables, *_ = self._pull(seeds)
        except ValueError as error:
            if NO_REVERSE_LOOP not in str(error):
                raise
            # Without jit, a `while_loop` on known values is a Python loop, which has a transpose.
            with cleanup.Block():
                private.disable_jit()
                self._pull = self._record(self._fn)[1]
            reached = self.reached(wanted)
            primals, variables, *_ = self._pull(seeds)
        gradients = [g if hit else None for g, hit in zip(primals + variables, reached, strict=True)]
        return [None if g is None else _conjugate(g) for g in gradients + self._watcher.collect()]

    def pull_many(self, cotangents: Gradients) -> Gradients:
        return jax.vmap(self.pull)(list(cotangents))

    def check_linear(self) -> None:
        linear = private.linear_part(self._pull)[0]
        if primitives.custom_lin_p not in jaxprs.contents({"jaxpr": linear}).operations:
            return

        def pull(cotangents: Arrays) -> Arrays:
            return [g for g in self.pull(cotangents) if g is not None]

        # Of a linear map, the derivative is the same everywhere, and nothing hides a part from it.
        count, shapes = len(self.outputs), jax.eval_shape(lambda: self.outputs)
        slope = jax.make_jaxpr(lambda at, along: jax.jvp(pull, [at], [along])[1])(shapes, shapes).jaxpr
        curved = any(jaxprs.needed_inputs(slope, [True] * len(slope.outvars))[:count])
        if curved or any(jaxprs.reads_into(jax.make_jaxpr(pull)(shapes).jaxpr, "stop_gradient")):
            raise Defeated("a custom_vjp rule must be linear in its cotangent, but one clips, tests or stops it")

    def reaches(self) -> list[bool]:
        def smoothed(primals: Arrays, values: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            with _ThroughSteps().active():
                return self._fn(primals, values, watch)

        again = JaxPullback(smoothed, self._primals, self._variables, self._watching)
        return [g is not None for g in again.pull([jnp.zeros_like(output) for output in again.outputs])]


def _seed(cotangent: Array, output: Array) -> Array:
    cotangent = _conjugate(cotangent if cotangent.dtype == output.dtype else cotangent.astype(output.dtype))
    return sharding.as_typed(cotangent, output)


class _Watcher:
    """Catches the cotangents of arrays whose number and shapes are known only once the function has run."""

    def __init__(self) -> None:
        self._caught: Gradients = []

    def start(self, anchor: Array | None) -> Watch:
        caught: Gradients = []
        self._caught = caught

        def watch(array: Array) -> Array:
            caught.append(None)
            return _catch(partial(caught.__setitem__, len(caught) - 1), array, anchor)

        return watch

    def collect(self) -> Gradients:
        caught = self._caught.copy()
        self._caught[:] = [None] * len(caught)
        return caught


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _catch(report: Callable[[Array], None], array: Array, anchor: Array) -> Array:
    """The identity. `anchor` is a primal, which keeps it in the backward pass whatever `array` depends on."""
    return array


def _catch_backward(report: Callable[[Array], None], _: None, cotangent: Array) -> tuple[Array | None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    report(cotangent)
    return cotangent, None


_catch.defvjp(lambda report, array, anchor: (array.value, None), _catch_backward, symbolic_zeros=True)


class _ThroughSteps(private.Interceptor):
    """Keeps a path through `round`, `sign`, `floor` and `ceil`, whose true zero JAX treats as a cut."""

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        if primitive not in _STEPS and _STEPS.isdisjoint(jaxprs.contents(params).operations):
            return super().process_primitive(primitive, values, params)
        if call := jaxprs.plain_call(primitive, params):
            with self.active():
                return jaxprs.evaluate(call, values)
        result = super().process_primitive(primitive, values, params)
        with self.suspended():
            total = sum(jnp.sum(jnp.real(value)) for value in values if _is_inexact(value))
            link = jnp.where(False, total, 0.0)
            return jax.tree.map(lambda x: x + link.astype(x.dtype) if _is_inexact(x) else x, result)


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)


class _ForwardOnly(private.Interceptor):
    """Under `jit`, forward mode through a `custom_vjp` fails only at compilation: too late to take another way."""

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        if primitive is primitives.custom_lin_p or primitives.custom_lin_p in jaxprs.contents(params).operations:
            raise Defeated("a custom_vjp function has no forward mode")
        return super().process_primitive(primitive, values, params)


def jvp(
    fn: Differentiable, primals: Arrays, variables: Arrays, tangents: Gradients, many: bool
) -> tuple[Arrays, Arrays, Gradients]:
    inputs = [*primals, *variables]
    moving = [position for position, tangent in enumerate(tangents) if tangent is not None]
    reached: list[bool] = []
    met_bare = False

    def note(array: Array) -> Array:
        nonlocal met_bare
        met_bare = True
        return array

    def forward(*moved: Array) -> tuple[Arrays, Arrays]:
        stand_ins = dict(zip(moving, moved, strict=True))
        values = [stand_ins.get(position, array) for position, array in enumerate(inputs)]
        outputs, aux = _call(fn, values[: len(primals)], variables, values[len(primals) :], lambda array: array, note)
        reached[:] = map(private.has_tangent, outputs)
        return outputs, aux

    def push(*directions: Array) -> tuple[Arrays, Arrays, Gradients]:
        at = [inputs[position] for position in moving]
        outputs, pushed, aux = jax.jvp(forward, at, list(map(sharding.as_typed, directions, at)), has_aux=True)
        return outputs, aux, [tangent if hit else None for tangent, hit in zip(pushed, reached, strict=True)]

    run = jax.vmap(push, out_axes=(None, None, 0)) if many else push
    directions = [tangents[position] for position in moving]
    with _ForwardOnly().active() if private.is_transformed() else nullcontext():
        results = run(*directions)
    if met_bare:  # Only a pullback shows whether a gradient gets there.
        pullback = JaxPullback(fn, primals, variables)
        pullback.reached([True] * len(pullback.outputs))
    return results
