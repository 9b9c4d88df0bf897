"""A checksum of what a model or a loss is made of, the same in every process that builds it alike.

It covers the user's code with the closures and globals that it names, and the settings and arrays of every object
in reach. Installed packages count by name. Names that frameworks number by themselves do not count.
"""

import dis
import functools
import hashlib
import inspect
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from types import CellType, CodeType, ModuleType
from typing import Any

import numpy as np

from unigrad import registry
from unigrad.arguments.models import adapt
from unigrad.contract.module import Module
from unigrad.datasets.batches import array_checksum
from unigrad.errors import log

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = (bool, int, float, complex, str, bytes, type(None))
# A framework's object keeps caches in private attributes. Those count that the first of these methods names.
_ENTRIES = ("hybrid_forward", "forward", "call", "__call__")
_CHILDREN = ("_modules", "_children")
_NUMBERED = ("name", "path", "output_names")


def fingerprint(value: Any) -> str | None:
    """`None` if a part cannot be read. That equals no other fingerprint."""
    try:
        return hashlib.sha256(repr(_Reader().read(value)).encode()).hexdigest()[:32]
    except Exception as error:  # Any object may be in reach, and none may stop a run that needs no fingerprint.
        log.debug("no fingerprint: %r", error)
        return None


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}  # Holding each object keeps its id from another.

    def read(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return tuple(map(self.read, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.read(value.co_consts)
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, np.dtype | np.generic):
            return repr(value)
        if isinstance(value, frozenset):
            return sorted(repr(self.read(item)) for item in value)
        if not self._is_new(value):
            return "again", self._seen[id(value)][0]
        if inspect.isclass(value):
            return self._class(value)
        if inspect.isfunction(value):
            return self._function(value)
        return self.read(type(value)), self._contents(value)

    def _is_new(self, value: Any) -> bool:
        known = len(self._seen)
        return self._seen.setdefault(id(value), (known, value))[0] == known

    def _class(self, kind: type) -> Any:
        if _is_installed(kind.__module__):
            return kind.__module__.partition(".")[0], kind.__qualname__
        members = {name: x for name, x in vars(kind).items() if not name.startswith("_") or _is_code(x)}
        return self.read(kind.__bases__), self._items(members)

    def _function(self, function: Any) -> Any:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
        given = self.read((*cells, function.__defaults__)), self._items(function.__kwdefaults__ or {})
        if _is_installed(function.__globals__.get("__name__")):
            return function.__qualname__, given
        scope, codes = function.__globals__, list(_codes(function.__code__))
        loads = (i.argval for code in codes for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
        named = {name: scope[name] for name in loads if name in scope}
        attributes = sorted({name for code in codes for name in code.co_names})
        modules = [x for x in (*cells, *named.values()) if isinstance(x, ModuleType)]
        for module in modules:  # As in `config.temperature`. The list grows by submodules.
            if not _is_installed(module.__name__):
                found = {f"{module.__name__}.{name}": vars(module)[name] for name in attributes if name in vars(module)}
                modules += [x for x in found.values() if isinstance(x, ModuleType) and x not in modules]
                named |= found
        return self.read(function.__code__), given, self._items(named)

    def _contents(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self.read(tuple(value.flat)) if value.dtype.hasobject else array_checksum(value)
        if inspect.ismethod(value):
            return self.read((value.__func__, value.__self__))
        if isinstance(value, functools.partial):
            return self.read((value.func, value.args)), self._items(value.keywords)
        if isinstance(value, property | staticmethod | classmethod):
            return self.read(value.fget if isinstance(value, property) else value.__func__)
        if isinstance(value, logging.Logger):
            return None
        module = None
        if owner := registry.owner(value):
            backend = registry.get(owner)
            with backend.scope(False):
                if backend.is_array(value):
                    return array_checksum(backend.to_numpy(value)) if backend.is_concrete(value) else None
                if module := adapt(backend, value, None):
                    held = zip(module.slots, module.read(), strict=True)
                    # The model itself may be a parameter. Random streams move on with each call.
                    own = [(s, x) for s, x in held if s.origin is value or self._is_new(s.origin)]
                    arrays = [(s.name, array_checksum(backend.to_numpy(x))) for s, x in own if s.role != "random"]
        return self._model(value, module, arrays) if module else self._object(value)

    def _model(self, model: Any, module: Module, arrays: list[Any]) -> Any:
        if any(slot.origin is model for slot in module.slots):
            return arrays
        layers = [self.read(layer) for layer in module.layers().values()]
        return arrays, layers, self._object(model), _graph(model)

    def _object(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return [self.read(item) for item in value.items()]
        if isinstance(value, list | tuple | set):
            return self.read(frozenset(value) if isinstance(value, set) else tuple(value))
        attributes = _attributes(value)
        if "__wrapped__" in attributes:  # A compiled function, beside its caches.
            return self.read(attributes["__wrapped__"])
        if not attributes:
            return None if " at 0x" in (text := repr(value)) else text
        if not registry.owner(value):
            return self._items(attributes)
        named = _named_by_code(type(value))
        # Hooks are kept under numbers that count up through the process.
        hooks = {n: tuple(x.values()) for n, x in attributes.items() if n.endswith("_hooks") and isinstance(x, dict)}
        settings = {name: x for name, x in attributes.items() if not name.startswith("_") or name in named}
        return self._items({name: x for name, x in (settings | hooks).items() if name not in _NUMBERED})

    def _items(self, named: Mapping[str, Any]) -> Any:
        return [(name, self.read(named[name])) for name in sorted(named)]


def _is_installed(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    if package in sys.stdlib_module_names or package.partition("_")[0] == "unigrad":
        return True
    file = vars(sys.modules[package]).get("__file__") if sys.modules.get(package) else None
    return package != "__main__" and bool(file) and str(file).startswith(_INSTALLED)


def _is_code(member: Any) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | staticmethod | classmethod)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name, None)
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if inspect.ismemberdescriptor(member)
    }
    return slots | dict(getattr(value, "__dict__", {}))


def _named_by_code(kind: type) -> set[str]:
    methods = [x for base in kind.__mro__ if not _is_installed(base.__module__) for x in vars(base).values()]
    methods += [inspect.getattr_static(kind, name) for name in _ENTRIES if name in dir(kind)][:1]
    functions = [inspect.unwrap(x) for x in methods if inspect.isfunction(x)]
    codes = [code for x in functions if inspect.isfunction(x) for code in _codes(x.__code__)]
    return {*_CHILDREN, *(name for code in codes for name in code.co_names)}


def _graph(model: Any) -> Any:
    """How the layers are connected, where no Python code says so."""
    bases = {base.__name__ for base in type(model).__mro__}
    if "ScriptModule" in bases:
        return [(node.kind(), [repr(x.toIValue()) for x in node.outputs()]) for node in model.inlined_graph.nodes()]
    if "SymbolBlock" in bases:
        return vars(model)["_cached_graph"][1].tojson()
    if "Functional" not in bases:
        return None
    config = model.get_config()  # Keras
    text = repr([config.get("output_layers"), *(layer.get("inbound_nodes") for layer in config["layers"])])
    for place, layer in enumerate(config["layers"]):
        text = text.replace(repr(layer.get("name")), str(place))
    return text
