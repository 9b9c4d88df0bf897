"""Checks, and the two ways to declare them: a case with the calls it goes through, or a scenario."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

from .calls import CALLS, run_call
from .case import Case
from .kit import Function, Kit
from .trial import Trial

Flavours = Callable[[type[Kit]], Iterable[str]]


@dataclass(frozen=True)
class Check:
    group: str
    case: str
    variant: str
    flavour: str
    prepared: bool
    run: Callable[[Trial], object]
    quick: bool
    dtype: str = "float32"

    @property
    def id(self) -> str:
        """As in `layer/conv2d/per_sample_grad.factored+prepared@nnx`."""
        path = "/".join(part for part in (self.group, self.case, self.variant) if part)
        return f"{path}{'+prepared' if self.prepared else ''}@{self.flavour}"


SOURCES: list[Callable[[type[Kit]], Iterable[Check]]] = []


def declared(kit: type[Kit]) -> Iterator[Check]:
    """Every check of this kit. With a stride, neighbouring cases keep different calls in the quick run."""
    listed = (check for source in SOURCES for check in source(kit))
    for turn, (_, group) in enumerate(groupby(listed, lambda check: (check.group, check.case))):
        members = list(group)
        quick = [check for check in members if check.quick]
        stride = min(kit.quick_stride, len(quick)) or 1
        kept = {check.id for check in quick[turn % stride :: stride]}
        yield from (replace(check, quick=check.id in kept) for check in members)


def plainest(kit: type[Kit]) -> Iterable[str]:
    return kit.flavours[:1]


def every(kit: type[Kit]) -> Iterable[str]:
    return kit.flavours


def mutable(kit: type[Kit]) -> Iterable[str]:
    return [flavour for flavour in kit.flavours if flavour not in kit.immutable]


def callable_models(kit: type[Kit]) -> Iterable[str]:
    return [flavour for flavour in kit.flavours if flavour not in kit.functional]


def untraced(kit: type[Kit]) -> Iterable[str]:
    return [flavour for flavour in kit.flavours if flavour not in kit.traced]


def cases(group: str, members: Iterable[Case], calls: str, quick: str, flavours: Flavours = every) -> None:
    """Each case goes through each of the space-separated calls, in each flavour, direct and prepared.

    The quick run keeps the `quick` calls ("name" or "name+prepared"), and takes the flavours in turn
    from one case to the next. `quick="*"` keeps every direct call.
    """
    listed = list(members)
    kept = set((calls if quick == "*" else quick).split())

    def expand(kit: type[Kit]) -> Iterator[Check]:
        names = list(flavours(kit))
        swap = kit.prepared_is_quicker and group not in ("call", "operator")
        for index, case in enumerate(listed):
            turn = names[index % len(names)] if names else None
            for flavour in names:
                for call in calls.split():
                    run = partial(run_call, case=case, call=CALLS[call])
                    for prepared in (False, True):
                        is_quick = flavour == turn and call + "+prepared" * (prepared != swap) in kept
                        yield Check(group, case.name, call, flavour, prepared, run, is_quick, case.dtype)

    SOURCES.append(expand)


def scenario(
    group: str,
    *,
    each: Callable[[type[Kit]], Iterable[str]] | Iterable[str] | None = None,
    flavours: Flavours = plainest,
    prepared: bool = False,
    quick: Container[str] | None = None,
) -> Callable[[Function], Function]:
    """Declare `function(trial)`, or `function(trial, variant)` for each variant. With `prepared` it runs
    through `ug.prepare` too. The quick run keeps the direct form in the first flavour, of the variants in
    `quick` if that is given; `quick="all"` keeps every form and flavour."""

    def declare(function: Function) -> Function:
        def bound(variant: str) -> Callable[[Trial], Any]:
            return (lambda trial: function(trial, variant)) if variant else function

        def expand(kit: type[Kit]) -> Iterator[Check]:
            for variant in [""] if each is None else each(kit) if callable(each) else each:
                for index, flavour in enumerate(flavours(kit)):
                    for route in (False, True) if prepared else (False,):
                        listed = quick is None or variant in quick
                        is_quick = quick == "all" or (listed and index == 0 and not route)
                        yield Check(group, function.__name__, variant, flavour, route, bound(variant), is_quick)

        SOURCES.append(expand)
        return function

    return declare
