"""Looks inside the jaxprs that operations such as `jit` and `scan` carry."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import primitives

from unigrad_jax import private


class Contents(NamedTuple):
    constants: frozenset[int]  # The `id` of each array that it closes over.
    operations: frozenset[Any]


_NOTHING = Contents(frozenset(), frozenset())
_contents: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()


def contents(params: Mapping[str, Any]) -> Contents:
    """What the jaxprs among an operation's parameters hold, at any depth."""
    return _union([_contents_of(jaxpr) for jaxpr in _jaxprs(params)])


def plain_call(primitive: Any, params: Mapping[str, Any]) -> Any:
    """The closed jaxpr of an operation that does no more than call it, else `None`."""
    if primitive is primitives.jit_p:
        return params["jaxpr"]
    return core.ClosedJaxpr(params["jaxpr"], ()) if primitive is primitives.remat_p else None


def evaluate(closed: Any, values: Sequence[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *values)


def needed_inputs(jaxpr: Any, wanted: Sequence[bool]) -> list[bool]:
    """Which inputs the wanted outputs depend on. JAX's own pruning keeps a `scan` carry that the body drops."""
    live = set(map(id, compress(jaxpr.outvars, wanted)))
    for equation in reversed(jaxpr.eqns):
        outputs = [id(var) in live for var in equation.outvars]
        if any(outputs) or equation.effects:
            live.update(map(id, compress(equation.invars, _needed_operands(equation, outputs))))
    return [id(var) in live for var in jaxpr.invars]


def reads_into(jaxpr: Any, name: str) -> list[bool]:
    """Which inputs an operation of this name depends on, also within plain calls."""
    live: set[int] = set()
    for equation in reversed(jaxpr.eqns):
        outputs = [id(var) in live for var in equation.outvars]
        if any(outputs):
            live.update(map(id, compress(equation.invars, _needed_operands(equation, outputs))))
        if call := plain_call(equation.primitive, equation.params):
            live.update(map(id, compress(equation.invars, reads_into(call.jaxpr, name))))
        elif equation.primitive.name == name:
            live.update(map(id, equation.invars))
    return [id(var) in live for var in jaxpr.invars]


def _needed_operands(equation: Any, wanted: list[bool]) -> Iterable[bool]:
    primitive, params = equation.primitive, equation.params
    if call := plain_call(primitive, params):
        return needed_inputs(call.jaxpr, wanted)
    if primitive is primitives.cond_p:
        branches = [needed_inputs(branch.jaxpr, wanted) for branch in params["branches"]]
        return [True, *map(any, zip(*branches, strict=True))]
    if primitive is not primitives.scan_p or not params["length"]:
        return repeat(True)
    constants, carries = private.scan_layout(params)
    while True:  # A carry that one step needs is wanted of the step before.
        needed = needed_inputs(params["jaxpr"].jaxpr, wanted)
        carried = [i for i in range(carries) if needed[constants + i] and not wanted[i]]
        if not carried:
            return needed
        wanted = [asked or i in carried for i, asked in enumerate(wanted)]


def _jaxprs(params: Mapping[str, Any]) -> Iterator[Any]:
    for name, value in params.items():
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            yield value
        elif name == "branches":
            yield from value


def _contents_of(jaxpr: Any) -> Contents:
    if (found := _contents.get(jaxpr)) is None:
        constants = frozenset(map(id, getattr(jaxpr, "consts", ())))
        own = Contents(constants, frozenset(equation.primitive for equation in jaxpr.eqns))
        found = _contents[jaxpr] = _union([own, *(contents(equation.params) for equation in jaxpr.eqns)])
    return found


def _union(parts: list[Contents]) -> Contents:
    if len(parts) < 2:
        return parts[0] if parts else _NOTHING
    constants, operations = zip(*parts, strict=True)
    return Contents(frozenset().union(*constants), frozenset().union(*operations))
