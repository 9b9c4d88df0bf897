"""Makes a parameter count where the function reads it through a closure, as a weight decay term does."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp

from unigrad.contract.backend import Array, Arrays
from unigrad.errors import UnsupportedError
from unigrad_jax import jaxprs
from unigrad_jax.private import Interceptor

_innermost: ContextVar["Substitution | None"] = ContextVar("substitution", default=None)
_of_this_call: ContextVar["Substitution | None"] = ContextVar("own_substitution", default=None)
_AMBIGUOUS = -1


class Substitution(Interceptor):
    """Gives each operation a variable's stand-in wherever it was handed the variable itself."""

    def __init__(self, variables: Arrays, stand_ins: Arrays) -> None:
        super().__init__()
        self.variables, self.stand_ins = variables, stand_ins  # Held, so that no `id` is used again.
        self.used: set[int] = set()  # The positions of the variables that were found in a closure.
        self.positions: dict[int, int] = {}
        for position, variable in enumerate(variables):
            self.positions[id(variable)] = _AMBIGUOUS if id(variable) in self.positions else position
        self.outer = _innermost.get()
        if self.outer:
            self._inherit(self.outer)

    def _inherit(self, outer: "Substitution") -> None:
        """An enclosing call's variable and its stand-in are one parameter here too."""
        for key, position in outer.positions.items():
            if position != _AMBIGUOUS:
                stand_in = id(outer.stand_ins[position])
                if (own := self.positions.get(stand_in, self.positions.get(key))) is not None:
                    self.positions.setdefault(key, own)
                    self.positions.setdefault(stand_in, own)

    def operands(self, values: Sequence[Any]) -> list[Any]:
        return [self._stand_in(id(value)) if id(value) in self.positions else value for value in values]

    def result(self, value: Any) -> Any:
        """`stop_gradient` of a stand-in gives the variable itself, which must not be taken for a new use."""
        if id(value) not in self.positions:
            return value
        with self.suspended():
            return jnp.copy(value)

    def _stand_in(self, key: int) -> Array:
        position = self.positions[key]
        if position == _AMBIGUOUS:
            raise UnsupportedError(
                "A parameter that the function reads through a closure must be one parameter, but this array "
                "stands at several places in the model. Give each place its own copy (jnp.copy)."
            )
        self._note(key)
        return self.stand_ins[position]

    def _note(self, key: int) -> None:
        if key in self.positions:
            self.used.add(self.positions[key])
            if self.outer:
                self.outer._note(key)

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        if self.positions.keys().isdisjoint(jaxprs.contents(params).constants):
            return super().process_primitive(primitive, values, params)
        # A jitted function keeps the arrays that it closes over to itself.
        if (call := jaxprs.plain_call(primitive, params)) is None:
            raise _out_of_reach(f"a jitted function inside {primitive.name}")
        with self.active():
            return self.operands(jaxprs.evaluate(call, values))

    def body(self, function: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            with _Refusal(self.positions.keys() - map(id, (*operands, *arguments))).active():
                return function(*arguments)

        return watched


class _Refusal(Interceptor):
    """Raises at a closed-over parameter where JAX cannot differentiate a closure."""

    def __init__(self, variables: Collection[int]) -> None:
        super().__init__()
        self.variables = set(variables)

    def operands(self, values: Sequence[Any]) -> list[Any]:
        self._refuse(map(id, values))
        return list(values)

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        self._refuse(jaxprs.contents(params).constants)
        return super().process_primitive(primitive, values, params)

    def _refuse(self, keys: Any) -> None:
        if not self.variables.isdisjoint(keys):
            raise _out_of_reach("a custom_jvp, custom_vjp or shard_map function")


def _out_of_reach(place: str) -> UnsupportedError:
    return UnsupportedError(
        f"Every use of a parameter must count, but {place} reads one through a closure, where JAX cannot "
        "differentiate it. Pass the parameter to that function as an argument."
    )


@contextmanager
def substituting(variables: Arrays, stand_ins: Arrays) -> Iterator[Substitution]:
    substitution = Substitution(variables, stand_ins)
    with holding(_innermost, substitution), holding(_of_this_call, substitution), substitution.active():
        yield substitution


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def new_call() -> AbstractContextManager[None]:
    """What a nested call takes as an input is still a use of the enclosing call's parameter."""
    return holding(_of_this_call, None) if _of_this_call.get() else nullcontext()


def distinct(array: Array) -> Array:
    """An input, or a parameter that was not selected, kept apart from a selected one that is the same object."""
    substitution = _of_this_call.get()
    return array if substitution is None else substitution.result(array)
