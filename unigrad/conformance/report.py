"""Results as a case-by-backend table for the terminal."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from unigrad.reports.report import cell

from .runner import Result

_STYLES = {"pass": "green", "gap": "yellow", "fail": "bold red"}


def _case_of(check_id: str) -> str:
    return "/".join(check_id.partition("@")[0].removesuffix("+prepared").split("/")[:2])


def _cell(counts: Counter[str]) -> Text:
    parts = [Text(f"{counts[status]} {status}", style) for status, style in _STYLES.items() if counts[status]]
    return Text(", ").join(parts) if parts else Text("-", "dim")


def table(results: Sequence[Result]) -> Table:
    backends = list(dict.fromkeys(result.backend for result in results))
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in results:
        counts[_case_of(result.id)][result.backend][result.status] += 1
    view = Table("case", *(Column(Text(cell(name))) for name in backends))
    for case, row in counts.items():
        view.add_row(Text(case), *(_cell(row[backend]) for backend in backends))
    view.add_section()
    view.add_row("all", *(_cell(Counter(r.status for r in results if r.backend == name)) for name in backends))
    return view
