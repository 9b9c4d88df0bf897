"""Finds a backend's `Inspector`, and a layer's `Describer`."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from unigrad import registry
from unigrad.contract.backend import Backend
from unigrad.contract.inspector import Describer, Inspector

_ABSENT = object()


@functools.cache
def inspector_of(backend: Backend) -> Inspector:
    plugin = registry.plugins().get(backend.name)
    return pkgutil.resolve_name(plugin.inspector)() if plugin and plugin.inspector else Inspector()


def describer_of(backend: Backend, layer: Any) -> Describer:
    guest = registry.guest_of(layer)
    return importlib.import_module(f"{guest.__name__}.describe").describer if guest else inspector_of(backend)


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Gives a class or an object an attribute of its own for a while, past any `__setattr__`."""
    kind: Any = type if isinstance(owner, type) else object
    own = vars(owner).get(name, _ABSENT)
    kind.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        kind.__delattr__(owner, name) if own is _ABSENT else kind.__setattr__(owner, name, own)
