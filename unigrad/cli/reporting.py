"""What the commands that make a report share: their options, and how they end."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from unigrad.cli.scripts import Scripts
from unigrad.errors import UnigradError
from unigrad.reports.report import Report, cell, checked_path

Inputs = Annotated[Path, typer.Option("--input", help="A .npy file, or a .npz file of several arguments.")]
Targets = Annotated[Path | None, typer.Option(help="A .npy or .npz file for the loss.")]
Loss = Annotated[str | None, typer.Option(help="cross_entropy, binary_cross_entropy, mse, or FILE.py:FUNCTION.")]
Training = Annotated[bool, typer.Option("--training", help="Run in training mode.")]
Destination = Annotated[Path | None, typer.Option("--report", help="Also write the report to a .html or .json file.")]
BackendName = Annotated[str | None, typer.Option("--backend", help="The framework of a plain function.")]


def finish(make: Callable[[Scripts], Report], destination: Path | None) -> NoReturn:
    """Exits 0 if the report is ok, 1 if not, and 2 with one line if there is no report."""
    scripts = Scripts()
    try:
        if destination:
            checked_path(destination)
        with redirect_stdout(sys.stderr):  # What the user's code prints.
            report = make(scripts)
        typer.echo(str(report))
        if destination:
            report.save(destination)
    except (Exception, SystemExit) as error:  # Either would otherwise pass for a verdict.
        typer.echo(f"error: {cell(_cause(error, scripts.last_line(error)))}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(0 if report.ok else 1)


def _cause(error: BaseException, line: str | None) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, UnigradError):
        return text
    place = f" at {line}" if line else ""
    return f"{type(error).__name__}{place}: {text[:500]}"
