"""Selects a backend's checks and runs them."""

from __future__ import annotations

import importlib
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import unigrad as ug
from unigrad import registry

from . import cases  # noqa: F401  (importing it declares the checks)
from .check import Check, declared
from .gaps import find_gap
from .kit import Kit
from .trial import Trial


@dataclass(frozen=True)
class Result:
    backend: str
    id: str
    status: str  # "pass", "gap" or "fail"
    detail: str = ""
    traceback: str = ""


def load_kit(backend: str) -> type[Kit]:
    plugins = registry.plugins()
    if backend not in plugins:
        raise LookupError(f"there is no backend {backend!r}; the backends are {', '.join(plugins)}")
    ug.load(backend)
    return importlib.import_module(plugins[backend].kit).KIT


def checks(kit: type[Kit], full: bool = False, only: Sequence[str] = ()) -> list[Check]:
    """The quick checks or all. Each of `only` is a glob for the start of an id; one must match."""
    return [
        check
        for check in declared(kit)
        if (full or check.quick) and (not only or any(fnmatchcase(check.id, f"{glob}*") for glob in only))
    ]


def run_check(kit_type: type[Kit], check: Check, device: str | None = None) -> Result:
    gap = find_gap(kit_type.name, check.id)
    try:
        kit = kit_type(check.flavour, device)
        with kit.precision(check.dtype):
            check.run(Trial(kit, check.prepared))
    except Exception as error:
        if gap and isinstance(error, ug.UnsupportedError):
            return Result(kit_type.name, check.id, "gap", gap.reason)
        return Result(kit_type.name, check.id, "fail", f"{type(error).__name__}: {error}", traceback.format_exc())
    if gap:
        return Result(kit_type.name, check.id, "fail", f"passes, but is listed as a gap: {gap.reason}")
    return Result(kit_type.name, check.id, "pass")


def run(backend: str, device: str | None = None, full: bool = False, only: Sequence[str] = ()) -> Iterator[Result]:
    """A backend or device that is missing, or a selection that matches nothing, is a failure."""
    try:
        kit = load_kit(backend)
        kit.add_second_cpu()
        device = find_device(kit, device)
        selected = checks(kit, full, only)
        if not selected:
            raise LookupError(f"no check matches {', '.join(only)}" + ("" if full else "; try --full"))
    except Exception as error:
        yield Result(backend, "setup/load", "fail", str(error), traceback.format_exc())
        return
    for check in selected:
        yield run_check(kit, check, device)


def find_device(kit: type[Kit], wanted: str | None) -> str | None:
    if wanted is None:
        return None
    name = wanted.lower().replace("cuda", "gpu")
    name = name if ":" in name else f"{name}:0"
    if name not in kit.devices():
        raise LookupError(f"{kit.name} has no device {wanted!r}; it has {', '.join(kit.devices())}")
    return name
