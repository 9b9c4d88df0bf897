"""What the three reports share."""

from __future__ import annotations

import io
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from unigrad.errors import ArgumentError

Row = dict[str, Any]


class Plot(NamedTuple):
    """Some of the table's columns, row by row, on a logarithmic axis."""

    title: str
    columns: tuple[str, ...]
    limit: float | None = None


@dataclass(repr=False)
class Report:
    """`rows` is the table, and `findings` says in sentences what it shows. A report is true if it is `ok`."""

    ok: bool
    title: str
    findings: list[str]
    rows: list[Row]  # Each has "ok", and a value for each of the `columns`.
    details: dict[str, Any] = field(default_factory=dict)

    kind: ClassVar[str]
    columns: ClassVar[tuple[str, ...]]  # The first names the row.
    plot: ClassVar[Plot]

    def __bool__(self) -> bool:
        return self.ok

    def stands_out(self, row: Row) -> bool:
        return not row["ok"]

    def is_numeric(self, column: str) -> bool:
        return any(isinstance(row[column], float) for row in self.rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid JSON: NaN and infinity become "nan" and "inf"."""
        head = {"report": self.kind, "ok": self.ok, "title": self.title, "findings": self.findings}
        return _plain({**head, **self.details, "rows": self.rows})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained page (.html) or `to_dict()` (.json)."""
        from unigrad.reports.page import page

        path = checked_path(path)
        text = json.dumps(self.to_dict(), indent=1) if path.suffix.lower() == ".json" else page(self)
        path.write_text(text, encoding="utf-8")

    def __repr__(self) -> str:
        from rich.console import Console  # Slow to import.
        from rich.table import Table

        table = Table(box=None, pad_edge=False)
        for column in self.columns:
            table.add_column(heading(column), justify="right" if self.is_numeric(column) else "left")
        for row in self.rows:
            table.add_row(*(cell(row[column]) for column in self.columns))
        text = io.StringIO()
        Console(file=text, width=10_000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        lines = [line.rstrip() for line in text.getvalue().splitlines()] if self.rows else []
        return "\n".join([cell(self.title), "", *lines, "", *map(cell, self.findings)]).rstrip()

    def _repr_html_(self) -> str:
        from unigrad.reports.page import fragment

        return fragment(self)


def checked_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    if path.suffix.lower() not in (".html", ".htm", ".json"):
        raise ArgumentError(
            f"A report is saved as .html or .json, got {str(path)!r}. Give the file one of those endings."
        )
    if path.is_dir() or not path.parent.is_dir():
        raise ArgumentError(f"A report is saved as a file in a folder that exists, got {str(path)!r}.")
    return path


def heading(column: str) -> str:
    return column.replace("_", " ")


def cell(value: Any) -> str:
    """Control characters in a user's names are spelt out, so that they act on no terminal."""
    if value is None:
        return "-"
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
