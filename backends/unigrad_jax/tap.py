"""The factored path: one sample's jaxpr, run under `vmap` with a zero added to each tapped output.

The zero's gradient is that output's cotangent. The weights are constants at a tap, so they cost nothing there.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from unigrad.contract.backend import Array, Arrays, Gradients, OneSample, Watch
from unigrad.contract.taps import Direct, Tap, View
from unigrad_jax import closures, fusions, jaxprs, rules
from unigrad_jax.autograd import PROBE, JaxPullback


class Site(NamedTuple):
    """A use of a variable that a rule covers."""

    position: int
    operand: int
    output: Any  # Its shape and dtype.
    describe: rules.Describe


class Step(NamedTuple):
    equation: Any
    inputs: list[int]
    outputs: list[int]
    site: Site | None


class Program:
    """A jaxpr over numbered values, with the calls that take a variable opened up and its uses sorted out."""

    def __init__(self, closed: Any, variables: int, use_rules: bool) -> None:
        self.values: list[Any] = [None] * len(closed.in_avals)  # The inputs come first, variables foremost.
        self.steps: list[Step] = []
        self.sites: list[Site] = []
        self._use_rules = use_rules
        self._views = {i: View.whole(i, aval) for i, aval in enumerate(closed.in_avals[:variables])}
        self._untapped: set[int] = set()
        self.results = self._add(closed, list(range(len(self.values))))
        self._untapped.update(self._views[i].position for i in self.results if i in self._views)
        self.direct = sorted(self._untapped)  # The variables with a use that no rule covers.

    def _number(self, value: Any = None) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _add(self, closed: Any, arguments: list[int]) -> list[int]:
        jaxpr = closed.jaxpr
        given = [*map(self._number, closed.consts), *arguments]
        numbers = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atoms: Any) -> list[int]:
            return [self._number(atom.val) if isinstance(atom, core.Literal) else numbers[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = read(equation.invars)
            views = {operand: self._views[i] for operand, i in enumerate(inputs) if i in self._views}
            if views and self._use_rules and (call := jaxprs.plain_call(equation.primitive, equation.params)):
                outputs = self._add(call, inputs)
            else:
                outputs = [self._number() for _ in equation.outvars]
                self.steps.append(Step(equation, inputs, outputs, self._classify(equation, views, outputs)))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return read(jaxpr.outvars)

    def _classify(self, equation: Any, views: Mapping[int, View], outputs: list[int]) -> Site | None:
        if len(views) == 1 and len(outputs) == 1 and self._use_rules:
            ((operand, view),) = views.items()
            if followed := rules.follow(equation, view):
                self._views[outputs[0]] = followed
                return None
            if describe := rules.match(equation, operand, view):
                self.sites.append(Site(view.position, operand, equation.outvars[0].aval, describe))
                return self.sites[-1]
        self._untapped.update(view.position for view in views.values())
        return None

    def run(self, inputs: Arrays, zeros: Arrays) -> tuple[Arrays, Arrays]:
        """The results, and each site's other operand."""
        values = [*inputs, *self.values[len(inputs) :]]
        last_reader = {i: step for step in self.steps for i in step.inputs} | dict.fromkeys(self.results)
        others: Arrays = []
        for step in self.steps:
            equation, site = step.equation, step.site
            operands = [values[i] for i in step.inputs]
            if site and site.position in self._untapped:
                operands[site.operand] = lax.stop_gradient(operands[site.operand])
            with equation.ctx.manager:
                result = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
            if site:
                result = result + zeros[len(others)]
                others.append(jnp.asarray(operands[1 - site.operand]))
            for i in step.inputs:
                if last_reader[i] is step:
                    values[i] = None
            for i, value in zip(step.outputs, result if equation.primitive.multiple_results else [result], strict=True):
                values[i] = value
        return [jnp.asarray(values[i]) for i in self.results], others


def _trace(fn: OneSample, batch: Arrays, variables: Arrays) -> Any:
    traced = []

    def one_sample(values: Arrays, probe: Array, sample: Arrays) -> Arrays:
        def substituted(substitution: closures.Substitution) -> Arrays:
            objective, aux = fn(sample, values)
            return substitution.operands([objective, *aux])

        return closures.run(substituted, variables, values, closures.probing(probe))

    # Only `vmap` knows the type of one sample of a sharded batch.
    jax.vmap(lambda sample: traced.append(jax.make_jaxpr(one_sample)(variables, PROBE, sample)))(batch)
    return traced[0]


def tap(
    fn: OneSample, batch: Arrays, variables: Arrays, use_rules: bool, afford: Callable[[int], None]
) -> tuple[list[list[Tap]], Array, Arrays]:
    if step := fusions.tracing.get():
        step.tapped = True
    variables, batch = list(variables), list(batch)
    program = Program(_trace(fn, batch, variables), len(variables) + 1, use_rules)
    sites, direct, inputs = program.sites, program.direct, [*variables, PROBE]

    def one_sample(sample: Arrays) -> tuple[Gradients, Arrays, Array, Arrays]:
        def forward(primals: Arrays, _: Arrays, watch: Watch) -> tuple[Arrays, Arrays]:
            copies = dict(zip(direct, primals, strict=False))
            values = [copies.get(position, variable) for position, variable in enumerate(inputs)]
            (objective, *aux), others = program.run(values + sample, primals[len(direct) :])
            return [objective], others + aux

        zeros = [jnp.zeros(site.output.shape, site.output.dtype) for site in sites]
        pullback = JaxPullback(forward, [inputs[position] for position in direct] + zeros, [])
        for position, reached in zip(direct, pullback.reached([True]), strict=False):
            if reached and position == len(variables):
                raise closures.ambiguous()
            if reached:
                afford(position)
        (objective,) = pullback.outputs
        if len(objective) == 1:
            gradients = [None if g is None else g[None] for g in pullback.pull([jnp.ones_like(objective)])]
        else:
            gradients = pullback.pull_many([jnp.eye(len(objective), dtype=objective.dtype)])
        return gradients, pullback.aux[: len(sites)], objective, pullback.aux[len(sites) :]

    gradients, others, objectives, aux = jax.vmap(one_sample)(batch)
    taps: list[list[Tap]] = [[] for _ in variables]
    for site, a, g in zip(sites, others, gradients[len(direct) :], strict=True):
        if g is not None:
            taps[site.position].append(site.describe(a, g))
    for position, g in zip(direct, gradients, strict=False):
        if g is not None:
            taps[position].append(Direct(g))
    return taps, objectives, aux
