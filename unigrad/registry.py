"""Finds the backends, and the one that a value belongs to, without importing a framework."""

import functools
import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from unigrad import cleanup
from unigrad.contract.backend import Backend
from unigrad.errors import ArgumentError, MissingFrameworkError


@dataclass(frozen=True)
class Plugin:
    """What an entry point in the group `unigrad.backends` names. Importing it imports no framework."""

    name: str
    framework: str  # The framework's top-level module.
    packages: tuple[str, ...]  # The top-level modules that define its arrays and models.
    backend: str  # "module:Class"
    kit: str  # The module that builds the conformance suite's models.
    install: str  # The command that installs the framework.
    # Model libraries that run on any backend, as top-level module -> the module that adapts it. That one has
    # `active_backend() -> str`, `adapt(value, backend) -> Module | None` and `adapt_loss(loss) -> Callable | None`,
    # `reduce` as in `Backend`, and if it hides masks on arrays, `get_mask(array)` and `set_mask(array, mask)`.
    # If its variables are no arrays, `unwrap(value)` gives a variable's array, and any other value as it is.
    guests: Mapping[str, str] = field(default_factory=dict)
    # Wraps a public call, if a compiler that reads Python code is running, so that the compiler leaves it alone.
    shield: Callable[[Any], Any] | None = None
    inspector: str | None = None  # "module:Class" of an `Inspector`, for `copy_weights` and the reports.

    def load(self) -> Backend:
        module, _, name = self.backend.partition(":")
        try:
            return getattr(importlib.import_module(module), name)()
        except ModuleNotFoundError as error:
            if error.name != self.framework:
                raise
            raise MissingFrameworkError(
                f"The {self.name} backend needs {self.framework}, which is not installed. Run: {self.install}"
            ) from error


_loaded: dict[str, Backend] = {}
_shields: list[list[Callable[[Any], Any]]] = []
_loading = cleanup.Lock()


@functools.cache
def plugins() -> dict[str, Plugin]:
    return {point.name: point.load() for point in importlib.metadata.entry_points(group="unigrad.backends")}


def shields() -> list[Callable[[Any], Any]]:
    # Not `functools.cache`, which such a compiler warns of.
    if not _shields:
        _shields.append([plugin.shield for plugin in plugins().values() if plugin.shield])
    return _shields[0]


def get(name: str) -> Backend:
    if not isinstance(name, str) or name not in plugins():
        raise ArgumentError(f"backend must be one of {', '.join(map(repr, plugins()))}, got {name!r}.")
    if name not in _loaded:
        with cleanup.Block():
            _loading.hold()
            if name not in _loaded:
                _loaded[name] = plugins()[name].load()
    return _loaded[name]


def load(name: str) -> ModuleType:
    """That framework's module, imported. MXNet is made importable on a current NumPy."""
    return get(name).framework


def imported() -> list[str]:
    return [name for name, plugin in plugins().items() if sys.modules.get(plugin.framework)]


def owner(value: Any) -> str | None:
    """The name of the backend that an array or a model belongs to."""
    guest = guest_of(value)
    return guest.active_backend() if guest else _owner_of_type(value.__class__)


def imported_guests() -> list[ModuleType]:
    guests = (guest for plugin in plugins().values() for guest in plugin.guests)
    return [adapter for guest in guests if sys.modules.get(guest) and (adapter := _guest_of_packages((guest,)))]


def guest_of(value: Any) -> ModuleType | None:
    return _guest_of_packages(_packages(value.__class__))


def guest_of_function(function: object) -> ModuleType | None:
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return guest_of(function) or _guest_of_packages((package,))


@functools.lru_cache(maxsize=512)
def _packages(kind: type) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(base.__module__).partition(".")[0] for base in kind.__mro__))


@functools.lru_cache(maxsize=512)
def _owner_of_type(kind: type) -> str | None:
    owners = (name for package in _packages(kind) for name, p in plugins().items() if package in p.packages)
    return next(owners, None)


@functools.lru_cache(maxsize=512)
def _guest_of_packages(packages: tuple[str, ...]) -> ModuleType | None:
    for plugin in plugins().values():
        for package, adapter in plugin.guests.items():
            if package in packages:
                return importlib.import_module(adapter)
    return None
