"""Results as a case-by-backend table, for the terminal and for the manual's support page."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rich.table import Column, Table
from rich.text import Text

from .gaps import GAPS, KINKS, find_gap
from .runner import Result, checks, load_kit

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
    view = Table("case", *(Column(Text(name)) for name in backends))
    for case, row in counts.items():
        view.add_row(Text(case), *(_cell(row[backend]) for backend in backends))
    view.add_section()
    view.add_row("all", *(_cell(Counter(r.status for r in results if r.backend == name)) for name in backends))
    return view


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def support_page(backends: Sequence[str]) -> str:
    """The page follows from the checks and the list of gaps, which the suite holds to be exact."""
    kits = {name: load_kit(name) for name in backends}
    notes = {gap: number for number, gap in enumerate(GAPS, 1)}
    tables: dict[str, dict[str, dict[str, list[int]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, kit in kits.items():
        for check in checks(kit, full=True):
            gap = find_gap(name, check.id)
            row = check.variant if check.group == "call" else check.case
            if check.group != "device" and not row.startswith("random_"):  # devices depend on the machine
                tables[check.group][row][name].append(notes[gap] if gap else 0)

    def cell(marks: list[int]) -> str:
        numbers = ", ".join(str(number) for number in sorted(set(marks) - {0}))
        if not numbers:
            return "yes" if marks else "-"
        return f"no ({numbers})" if all(marks) else f"partly ({numbers})"

    parts = [
        "# Support",
        "<!-- Written by `python -m tests.conformance.test_support_page`. Do not edit. -->",
        'What the [conformance suite](conformance.md) holds each backend to. "yes" means every call, method '
        'and mode that the case goes through, direct and prepared. "partly" and "no" name the gaps below, '
        'where the call raises `UnsupportedError`. "-" means that the case cannot occur on that framework.',
        "## Kinds of model",
        _markdown(["Backend", "Kinds"], ([n, ", ".join(k.flavours + k.wrappers)] for n, k in kits.items())),
        "## Gaps in the frameworks",
        _markdown(["Gap", "Backend", "Reason"], ([str(n), gap.backend, gap.reason] for gap, n in notes.items()))
        if notes
        else "The suite's cases meet none.",
        "## Kinks",
        "Where a function has no derivative, unigrad returns the framework's own choice.",
        _markdown(
            ["Kink", *backends],
            ([kink, *(", ".join(f"{v:g}" for v in row[n]) for n in backends)] for kink, row in KINKS.items()),
        ),
    ]
    for group, rows in tables.items():
        body = ([f"`{row}`", *(cell(marks[name]) for name in backends)] for row, marks in rows.items())
        parts += [f"## Group `{group}`", _markdown(["Case", *backends], body)]
    return "\n\n".join(parts) + "\n"
