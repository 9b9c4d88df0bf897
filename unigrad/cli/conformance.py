"""`unigrad conformance`."""

import dataclasses
import faulthandler
import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from unigrad import registry
from unigrad.reports.report import cell

if TYPE_CHECKING:
    from unigrad.conformance import Result


def conformance(
    backend: Annotated[list[str] | None, typer.Option(help="Repeat for several. Default: all installed.")] = None,
    device: Annotated[str | None, typer.Option(help="As cpu, cpu:1 or gpu:0. Default: the framework's own.")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write every result to this file.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="A glob for the start of the ids to run.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Every case by every call and kind of model.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show each failure's traceback.")] = False,
) -> None:
    """Check the backends against answers worked out without them. Exits 1 on a failure."""
    from unigrad.conformance import report, run

    if json_file and (json_file.is_dir() or not json_file.parent.is_dir()):
        raise typer.BadParameter(f"must be a file in a folder that exists, got {json_file}", param_hint="--json")
    installed = [name for name, plugin in registry.plugins().items() if importlib.util.find_spec(plugin.framework)]
    console, errors = Console(highlight=False), Console(stderr=True, highlight=False)
    if not (backend or installed):
        errors.print("No framework is installed. `unigrad doctor` says how to get one.")
        raise typer.Exit(1)

    faulthandler.enable(2)  # A native crash would otherwise end the run without a word.
    results: list[Result] = []
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=None)
        for name in dict.fromkeys(backend or installed):
            for result in run(name, device, full, only or ()):
                results.append(result)
                progress.update(task, description=f"{len(results)} checks")
                if result.status == "fail":
                    detail = f"\n{result.traceback}" if verbose and result.traceback else result.detail
                    for line in f"FAIL {name} {result.id}: {detail}".splitlines():
                        errors.print(Text(cell(line)), soft_wrap=True)
    console.print(report.table(results))
    ok = all(result.status != "fail" for result in results)
    if json_file:
        document = {"ok": ok, "device": device, "results": [dataclasses.asdict(result) for result in results]}
        json_file.write_text(json.dumps(document, indent=1), encoding="utf-8")
    raise typer.Exit(0 if ok else 1)
