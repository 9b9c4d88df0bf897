"""Finds a backend's `Inspector`, and a layer's `Describer`."""

import functools
import importlib
import pkgutil
from typing import Any

from unigrad import registry
from unigrad.contract.backend import Backend
from unigrad.contract.inspector import Describer, Inspector


@functools.cache
def inspector_of(backend: Backend) -> Inspector:
    plugin = registry.plugins().get(backend.name)
    return pkgutil.resolve_name(plugin.inspector)() if plugin and plugin.inspector else Inspector()


def describer_of(backend: Backend, layer: Any) -> Describer:
    guest = registry.guest_of(layer)
    return importlib.import_module(f"{guest.__name__}.describe").describer if guest else inspector_of(backend)
