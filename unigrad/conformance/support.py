"""The manual's support page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .gaps import GAPS, KINKS, find_gap
from .runner import checks, load_kit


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
        "Where a function has no derivative, unigrad returns the framework's own choice. On MXNet it makes tied "
        "maxima share the gradient, where natively each gets all of it.",
        _markdown(
            ["Kink", *backends],
            ([kink, *(", ".join(f"{v:g}" for v in row[n]) for n in backends)] for kink, row in KINKS.items()),
        ),
    ]
    for group, rows in tables.items():
        body = ([f"`{row}`", *(cell(marks[name]) for name in backends)] for row, marks in rows.items())
        parts += [f"## Group `{group}`", _markdown(["Case", *backends], body)]
    return "\n\n".join(parts) + "\n"
