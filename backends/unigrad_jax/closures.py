"""What it means when the function reads a parameter through a closure, as weight decay and target networks do.

A parameter of NNX or Keras is a Variable. Reading that Variable is a use, and its array in any other hands is a
constant. A parameter of an immutable model is a bare array, which could be either, so no gradient may reach it there.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import jax.numpy as jnp
from jax.extend.core import primitives

from unigrad import cleanup
from unigrad.contract.backend import Array, Arrays
from unigrad.errors import ArgumentError, UnsupportedError
from unigrad_jax import jaxprs, private, variable_reads

T = TypeVar("T")
OnBare = Callable[[Array], Array]

# The passes under way, innermost first, and those of them that belong to the innermost call.
_passes: ContextVar[tuple["Substitution", ...]] = ContextVar("passes", default=())
_of_this_call: ContextVar[tuple["Substitution", ...]] = ContextVar("passes_of_this_call", default=())
# During a pass a Variable hands out a copy of its array, which tells it from a twin. By the copy's `id`, the Variable.
# A tracer would do that too, but it would stay in the cache of a jitted function.
_holders: dict[int, Any] = {}
# The arrays of Variables that were met inside a trace from before the pass, which does not say who had read them.
_traced_earlier: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class Substitution(private.Interceptor):
    """Gives each operation a parameter's stand-in wherever it was handed what the parameter's Variable holds.

    For a bare parameter that a closure reads, it gets `on_bare(array)`. Without that function, the array itself.
    """

    def __init__(self, variables: Arrays, stand_ins: Arrays, on_bare: OnBare | None) -> None:
        super().__init__()
        self.variables, self.stand_ins, self._on_bare = variables, stand_ins, on_bare
        self.arrays = {id(array): array for array in variables}
        self.held: dict[int, Array] = {}  # By the `id` of each Variable, its stand-in.
        self.copies: dict[int, Array] = {}  # By the `id` of each Variable, the copy that it hands out.
        self._bare = set(self.arrays)
        self._originals: dict[int, list[int]] = {key: [key] for key in self.arrays}
        for outer in _passes.get()[:1]:
            self._inherit(outer)

    def _inherit(self, outer: "Substitution") -> None:
        """An enclosing pass's parameter and its stand-in are one parameter here too."""
        for variable, stand_in in zip(outer.variables, outer.stand_ins, strict=True):
            if id(stand_in) in self._originals:
                originals = outer._originals[id(variable)]
                self._originals[id(stand_in)] += originals
                self.arrays.update((key, outer.arrays[key]) for key in originals)
                self._bare.update(outer._bare.intersection(originals))
        own = dict(zip(map(id, self.variables), self.stand_ins, strict=True))
        self.held = {holder: own[id(array)] for holder, array in outer.held.items() if id(array) in own}

    def own(self, given: Mapping[int, Array]) -> dict[int, Array]:
        """Note which Variable has which stand-in. Returns what an enclosing pass knows each of them by."""
        variables = dict(zip(map(id, self.stand_ins), self.variables, strict=True))
        for holder, array in given.items():
            if id(array) in variables:
                self.held[holder] = array
                self._bare.difference_update(self._originals[id(variables[id(array)])])
        return {holder: variables.get(id(array), array) for holder, array in given.items()}

    def needs_python(self) -> bool:
        """Whether jitted functions must run their Python again, to show whose arrays they read."""
        return bool(_traced_earlier) and any(key in _traced_earlier for key in self.arrays)

    def is_parameter(self, key: int) -> bool:
        if key in self._bare:
            return self._on_bare is not None
        return key in _holders and id(_holders[key]) in self.held

    def is_of_a_variable(self, key: int) -> bool:
        return key in self.arrays and key not in self._bare

    def operands(self, values: Sequence[Any]) -> list[Any]:
        return [self._stand_in(value) if self.is_parameter(id(value)) else value for value in values]

    def _stand_in(self, array: Array) -> Array:
        if id(array) not in self._bare:
            return self.held[id(_holders[id(array)])]
        assert self._on_bare
        with self.suspended():
            return self._on_bare(array)

    def result(self, value: Any) -> Any:
        """`stop_gradient` of a stand-in gives the variable itself, which must not be taken for a new use."""
        if id(value) not in self.arrays:
            return value
        with self.suspended():
            return jnp.copy(value)

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        contents = jaxprs.contents(params)
        if contents.operations:
            # `jit` keeps the arrays that it closes over to itself, and the others take them as operands.
            self._note_earlier_trace([*contents.constants, *([] if primitive is primitives.jit_p else map(id, values))])
        if not any(map(self.is_parameter, contents.constants)):
            return super().process_primitive(primitive, values, params)
        if (call := jaxprs.plain_call(primitive, params)) is None:
            raise _out_of_reach(f"a jitted function inside {primitive.name}")
        with self.active():
            return self.operands(jaxprs.evaluate(call, values))

    def _note_earlier_trace(self, keys: Iterable[int]) -> None:
        for key in keys:
            if self.is_of_a_variable(key) and key not in _holders:
                _traced_earlier[key] = self.arrays[key]

    def body(self, function: Callable[..., Any], operands: Sequence[Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            with _Refusal(self, {*map(id, (*operands, *arguments))}).active():
                return function(*arguments)

        return watched


class _Refusal(private.Interceptor):
    """Raises at a closed-over parameter where JAX cannot differentiate a closure."""

    def __init__(self, substitution: Substitution, arguments: set[int]) -> None:
        super().__init__()
        self._substitution, self._arguments = substitution, arguments

    def operands(self, values: Sequence[Any]) -> list[Any]:
        self._refuse(map(id, values))
        return list(values)

    def process_primitive(self, primitive: Any, values: Sequence[Any], params: dict[str, Any]) -> Any:
        self._refuse(jaxprs.contents(params).constants)
        return super().process_primitive(primitive, values, params)

    def _refuse(self, keys: Iterable[int]) -> None:
        if any(key not in self._arguments and self._substitution.is_parameter(key) for key in keys):
            raise _out_of_reach("a custom_jvp, custom_vjp or shard_map function")


def _out_of_reach(place: str) -> UnsupportedError:
    return UnsupportedError(
        f"Every use of a parameter must count, but {place} reads one through a closure, where JAX cannot "
        "differentiate it. Pass the parameter to that function as an argument."
    )


def probing(probe: Array) -> OnBare:
    """The array stays a constant, but depends on `probe`. A gradient that reaches the probe is `ambiguous`."""
    return lambda array: jnp.where(False, jnp.astype(probe, array.dtype), array)


def ambiguous() -> ArgumentError:
    return ArgumentError(
        "An array must be either a parameter or a constant, but a closure reads, with a gradient, the very arrays "
        "that this immutable model holds. If they are constants there, as in a target network, read them through "
        "jax.lax.stop_gradient or copy them with jax.tree.map(jnp.copy, params). If they count, as in weight decay, "
        "move that term from the closure into the function, and read them from its argument: "
        "ug.Functional(lambda p, x, y: loss(apply(p, x), y) + decay(p), params)."
    )


def own(given: Mapping[int, Array]) -> None:
    """Called by a model as it starts to run, with the array that it has for each Variable, by that one's `id`."""
    for substitution in _of_this_call.get():
        given = substitution.own(given)


def _read(holder: Any, array: Array) -> Array:
    """What a Variable that holds `array` hands out."""
    passes, key = _passes.get(), id(holder)
    for substitution in passes:
        if key in substitution.held or substitution.is_of_a_variable(id(array)):
            if (copy := passes[0].copies.get(key)) is None:
                copy = passes[0].copies[key] = private.copy_in_own_trace(array)
                _holders[id(copy)] = holder
                weakref.finalize(copy, _holders.pop, id(copy))
            return copy
    return array


@contextmanager
def substituting(variables: Arrays, stand_ins: Arrays, on_bare: OnBare | None = None) -> Iterator[Substitution]:
    substitution = Substitution(variables, stand_ins, on_bare)
    with (
        holding(_passes, (substitution, *_passes.get())),
        holding(_of_this_call, (substitution, *_of_this_call.get())),
    ):
        variable_reads.route(_read, own)
        if substitution.needs_python():
            private.disable_jit()
        substitution.activate()
        yield substitution


def run(function: Callable[[Substitution], T], variables: Arrays, stand_ins: Arrays, on_bare: OnBare) -> T:
    """`function` within `substituting`, and once more if it turns out that jitted functions must run their Python."""
    while True:
        with substituting(variables, stand_ins, on_bare) as substitution:
            before, result = substitution.needs_python(), function(substitution)
        if before or not substitution.needs_python():
            return result


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    with cleanup.Block():
        cleanup.later(variable.set, variable.get())
        variable.set(value)
        yield


class NewCall(cleanup.Block):
    """What a nested call takes as an input is still a use of the enclosing call's parameter."""

    def __enter__(self) -> None:
        super().__enter__()
        private.keep_thread_state()
        if passes := _of_this_call.get():
            cleanup.later(_of_this_call.set, passes)
            _of_this_call.set(())


def distinct(array: Array) -> Array:
    """An input, or a parameter that was not selected, kept apart from a selected one that is the same object."""
    passes = _of_this_call.get()
    return passes[0].result(array) if passes else array
