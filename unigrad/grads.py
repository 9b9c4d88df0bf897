"""`Grads` and `Value`, the results that are more than an array."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unigrad import cleanup, registry
from unigrad.errors import ArgumentError, MissingNameError, no_match

if TYPE_CHECKING:
    from unigrad.arguments.models import Models
    from unigrad.contract.backend import Array, Backend


class Value(NamedTuple):
    """What `with_value=True` adds. `loss` is `None` where the call has none."""

    loss: Any
    output: Any


@dataclass(frozen=True)
class Source:
    """All of a `Grads` but its arrays. Equal sources may replace each other, as in a loop's carry."""

    models: Models = field(compare=False)
    leading: int = 0  # Axes before the parameter's own.
    unused: tuple[str, ...] = field(default=(), compare=False)
    method: str | None = field(default=None, compare=False)

    def __deepcopy__(self, memo: Any) -> Source:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (_WithoutModel(self.models.backend.name), self.leading, self.unused, self.method)


class _WithoutModel:
    """Stands for the model in a result that was pickled."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def backend(self) -> Backend:
        return registry.get(self._name)

    @cleanup.protected
    def store(self, *arguments: Any) -> Any:
        raise ArgumentError(".tree() and .store() need the model, but this result was pickled without it.")

    gradient_tree = store


class _Builder(NamedTuple):
    names: tuple[str, ...]
    source: Source

    def unflatten(self, children: list[Array]) -> Grads:
        grads = Grads(zip(self.names, children, strict=False), self.source, *children[len(self.names) :])
        return self.source.models.backend.wrap_grads(grads)


class Grads(Mapping[str, Any]):
    """An ordered, read-only mapping from parameter name to gradient."""

    def __init__(self, entries: Iterable[tuple[str, Array]], source: Source, sample_norms: Array | None = None) -> None:
        self._entries = dict(entries)
        self.source = source
        self.sample_norms = sample_norms

    def __getitem__(self, name: str) -> Array:
        if name not in self._entries:
            raise MissingNameError(str(no_match("gradient", str(name), self._entries)))
        return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def unused(self) -> tuple[str, ...]:
        """The names that the loss does not reach. Their entries are zeros."""
        return self.source.unused

    @property
    def method(self) -> str | None:
        """How a per-sample result was computed: "factored", "vmap" or "loop"."""
        return self.source.method

    @cleanup.protected
    def flatten(self) -> Array:
        """A vector, or a matrix with one row for each sample and output element."""
        with self._scope():
            xp, columns = self._xp, []
            for array in self.values():
                shape, leading = tuple(array.shape), self.source.leading
                width = math.prod(shape[leading:])
                columns.append(xp.reshape(array, (math.prod(shape[:leading]), width) if leading else (width,)))
            return xp.concat(columns, axis=-1)

    @cleanup.protected
    def norm(self) -> Array:
        """The L2 norm of all entries together, accumulated in at least float32."""
        with self._scope():
            return self._norm(list(self.values()))

    def numpy(self) -> Grads:
        to_numpy = self.source.models.backend.to_numpy

        def convert(array: Array) -> np.ndarray | None:
            return array if array is None or isinstance(array, np.ndarray) else to_numpy(array)

        return Grads(((name, convert(g)) for name, g in self.items()), self.source, convert(self._norms_at_hand))

    @cleanup.protected
    def tree(self) -> Any:
        """For an optimiser: on JAX the parameters' own nest, elsewhere `(gradient, parameter)` pairs."""
        with self._scope():
            return self.source.models.gradient_tree(self._entries, self.source.leading)

    @cleanup.protected
    def store(self) -> None:
        """Write `.grad` for a native torch or Gluon optimiser."""
        if self.source.leading:
            raise ArgumentError(
                ".store() takes one gradient for each parameter, but this result has one for each sample or "
                "output. Store the result of param_grad or clipped_grad."
            )
        self.source.models.store(self._entries)

    def open_nest(self) -> tuple[tuple[str, ...], list[Array], _Builder]:
        """For `unigrad.nests`: a nested call's result may be part of a model's output."""
        norms = {} if self._norms_at_hand is None else {"sample_norms": self._norms_at_hand}
        return (*self, *norms), [*self.values(), *norms.values()], _Builder(tuple(self), self.source)

    @cleanup.protected
    def __repr__(self) -> str:
        from rich.console import Console  # Slow to import, and seldom needed.
        from rich.table import Table

        backend = self.source.models.backend
        table = Table("name", "shape", "dtype", "norm", box=None, pad_edge=False)
        for name, array in self.items():
            if not (isinstance(array, np.ndarray) or backend.is_array(array)):
                table.add_row(repr(name)[1:-1], "", type(array).__name__, "")
                continue
            on_host = isinstance(array, np.ndarray)
            norm = "unused" if name in self.unused else "traced"
            if norm == "traced" and (on_host or backend.is_concrete(array)):
                with self._scope():
                    size = self._norm([array])
                norm = f"{(size if on_host else backend.to_numpy(size)).item():.4g}"
            dtype = array.dtype.name if on_host else backend.dtype(array)
            table.add_row(repr(name)[1:-1], str(tuple(array.shape)), dtype, norm)
        text = io.StringIO()
        Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    @property
    def _norms_at_hand(self) -> Array | None:
        """A backend's subclass may raise from `sample_norms`, where its framework has dropped them."""
        return self.sample_norms

    @property
    def _on_host(self) -> bool:
        return all(isinstance(array, np.ndarray) for array in self.values())

    @property
    def _xp(self) -> Any:
        from array_api_compat import numpy as host

        return host if self._on_host else self.source.models.backend.xp

    def _scope(self) -> Any:
        return self.source.models.backend.scope(any("64" in str(array.dtype) for array in self._arrays()))

    def _arrays(self) -> Iterator[Array]:
        return (array for array in self.values() if hasattr(array, "dtype"))

    def _norm(self, arrays: list[Array]) -> Array:
        from array_api_compat import numpy as host

        backend, on_host = self.source.models.backend, isinstance(arrays[0], np.ndarray)
        xp, cast = (host, np.asarray) if on_host else (backend.xp, backend.cast)
        double = any(name in str(array.dtype) for array in arrays for name in ("float64", "complex128"))
        dtype, limit = ("float64", 1e250) if double else ("float32", 1e30)

        def magnitudes() -> Iterator[Array]:
            return (cast(xp.abs(array), dtype) for array in arrays)

        # Unscaled, the squares would leave the dtype's range long before the norm does.
        largest = functools.reduce(xp.maximum, (xp.sum(x) if 0 in x.shape else xp.max(x) for x in magnitudes()))
        scale = xp.clip(largest, 1 / limit, limit)
        return scale * xp.sqrt(sum(xp.sum(x * x) for x in (own / scale for own in magnitudes())))
