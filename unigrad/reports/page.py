"""A report as HTML, with its plot as inline SVG. It has no script and loads nothing."""

from __future__ import annotations

import html
import math
from typing import Any

from unigrad.reports.report import Report, Row, cell, heading

_STYLE = """
.unigrad { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff; padding: 8px 16px }
.unigrad h1 { font-size: 20px; margin: 8px 0 } .unigrad h2 { font-size: 15px; margin: 20px 0 6px }
.unigrad h1 b { color: #fff; background: #1b7a4b; border-radius: 4px; padding: 2px 8px; margin-right: 8px }
.unigrad h1 b.bad { background: #b3261e }
.unigrad li { margin: 4px 0; max-width: 960px; overflow-wrap: anywhere }
.unigrad table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.unigrad th, .unigrad td { text-align: left; padding: 3px 10px; border-bottom: 1px solid #e4e7eb; vertical-align: top }
.unigrad td { overflow-wrap: anywhere } .unigrad .number { text-align: right; white-space: nowrap }
.unigrad tr.bad td { background: #fdecea }
.unigrad svg { max-width: 100%; height: auto } .unigrad text { font-size: 12px; fill: #1f2933 }
.unigrad text.bad { fill: #b3261e; font-weight: 600 }
"""
_COLOURS = ("#0072b2", "#e69f00", "#009e73")  # Told apart with any colour vision.
_ROW, _TOP, _WIDTH, _MARGIN, _LETTER = 20, 48, 560, 50, 7.2


def page(report: Report) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    title = f"<title>{_text(report.title)}</title>"
    return f'<!doctype html>\n<html lang="en"><head>{head}{title}</head>\n<body>{fragment(report)}</body></html>\n'


def fragment(report: Report) -> str:
    badge = "<b>ok</b>" if report.ok else '<b class="bad">not ok</b>'
    findings = "".join(f"<li>{_text(finding)}</li>" for finding in report.findings)
    return (
        f'<div class="unigrad"><style>{_STYLE}</style>\n<h1>{badge}{_text(report.title)}</h1>\n<ul>{findings}</ul>\n'
        f"<h2>{_text(report.plot.title)}</h2>\n{_plot(report)}\n<h2>Table</h2>\n{_table(report)}</div>"
    )


def _text(value: Any) -> str:
    return html.escape(cell(value))


def _table(report: Report) -> str:
    styles = {column: ' class="number"' if report.is_numeric(column) else "" for column in report.columns}
    lines = ["<tr>" + "".join(f"<th{style}>{heading(column)}</th>" for column, style in styles.items()) + "</tr>"]
    for row in report.rows:
        cells = "".join(f"<td{style}>{_text(row[column])}</td>" for column, style in styles.items())
        lines.append(f"<tr{_flag(report, row)}>{cells}</tr>")
    return "<table>" + "\n".join(lines) + "</table>"


def _flag(report: Report, row: Row) -> str:
    return ' class="bad"' if report.stands_out(row) else ""


def _plot(report: Report) -> str:
    """One line for each row. Zeros stand left of the axis, and values that are not finite right of it."""
    plot, rows = report.plot, report.rows
    values = [row[column] for row in rows for column in plot.columns] + [plot.limit]
    powers = [math.log10(value) for value in values if value and math.isfinite(value)] or [0.0]
    low, high = math.floor(min(powers) - 0.01), math.ceil(max(powers) + 0.01)
    labels = [cell(row[report.columns[0]]) for row in rows]
    start = round(_LETTER * max(map(len, labels), default=0)) + 20
    left, bottom = start + _MARGIN, _TOP + _ROW * len(rows)

    def x_of_power(power: float) -> float:
        return round(left + _WIDTH * (power - low) / (high - low), 1)

    def x(value: float) -> float:
        if not math.isfinite(value):
            return left + _WIDTH + _MARGIN - 10
        return x_of_power(math.log10(value)) if value else start + 10

    def rule(at: float, label: str, style: str, y: int = _TOP - 8) -> str:
        line = f'<line x1="{at}" x2="{at}" y1="{_TOP}" y2="{bottom}" {style}/>'
        return f'{line}<text x="{at}" y="{y}" text-anchor="middle">{label}</text>'

    grid = 'stroke="#e4e7eb"'
    parts = [rule(x_of_power(power), f"1e{power}", grid) for power in range(low, high + 1, 1 + (high - low) // 12)]
    parts += [rule(x(0), "0", grid), rule(x(math.inf), "NaN", grid)]
    if plot.limit:
        parts.append(rule(x(plot.limit), "limit", 'stroke="#b3261e" stroke-dasharray="4 3"', bottom + 14))
    for index, (column, colour) in enumerate(zip(plot.columns, _COLOURS, strict=False)):
        at = left + 190 * index
        parts.append(
            f'<circle cx="{at}" cy="12" r="5" fill="{colour}"/><text x="{at + 10}" y="16">{heading(column)}</text>'
        )
    for place, (row, label) in enumerate(zip(rows, labels, strict=True)):
        y = _TOP + _ROW * place + _ROW // 2
        parts.append(f'<text x="{start - 8}" y="{y + 4}" text-anchor="end"{_flag(report, row)}>{_text(label)}</text>')
        parts.append(f'<line x1="{start}" x2="{x(math.inf)}" y1="{y}" y2="{y}" stroke="#f0f2f4"/>')
        if all(row[column] is None for column in plot.columns):
            parts.append(
                f'<text x="{start + 6}" y="{y + 4}"{_flag(report, row)}>{_text(row[report.columns[-1]])}</text>'
            )
        for index, (column, colour) in enumerate(zip(plot.columns, _COLOURS, strict=False)):
            if (value := row[column]) is not None:
                tip = f"<title>{heading(column)}: {_text(row[column])}</title>"
                parts.append(f'<circle cx="{x(value)}" cy="{y}" r="{6 - 1.5 * index}" fill="{colour}">{tip}</circle>')
    width, height = left + _WIDTH + 2 * _MARGIN, bottom + 20
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg role="img" aria-label="{_text(plot.title)}" {size}>' + "\n".join(parts) + "</svg>"
