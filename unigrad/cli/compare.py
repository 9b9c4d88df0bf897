"""`unigrad compare`."""

from pathlib import Path
from typing import Annotated

import typer

from unigrad.cli import files, reporting
from unigrad.cli.scripts import Scripts
from unigrad.porting.compare import compare as compare_models
from unigrad.porting.copying import copy_weights
from unigrad.reports.report import Report


def compare(
    original: Annotated[str, typer.Argument(help="FILE.py:NAME of a function that builds the original.")],
    port: Annotated[str, typer.Argument(help="The same for the port.")],
    inputs: reporting.Inputs,
    targets: reporting.Targets = None,
    loss: reporting.Loss = None,
    copy: Annotated[bool, typer.Option("--copy-weights", help="Give the port the original's weights first.")] = False,
    input_b: Annotated[Path | None, typer.Option(help="The port's own inputs.")] = None,
    mapping: Annotated[Path | None, typer.Option(help="A JSON object from the original's names to the port's.")] = None,
    tolerance: Annotated[float | None, typer.Option(help="Relative. Default: one that fits the dtype.")] = None,
    training: reporting.Training = False,
    backend: reporting.BackendName = None,
    report: reporting.Destination = None,
) -> None:
    """Check a port's outputs and gradients against the original's. Exits 0 on a match, 1 if not, 2 on bad use."""

    def make(scripts: Scripts) -> Report:
        x, y, x_b = map(files.load_arrays, (inputs, targets, input_b))
        names = files.load_mapping(mapping)
        a, b = scripts.model(original), scripts.model(port)
        if copy:
            b = copy_weights(a, b, mapping=names, inputs=x, inputs_b=x_b)
        return compare_models(
            a,
            b,
            x,
            y,
            loss=scripts.loss(loss),
            mapping=names,
            inputs_b=x_b,
            training=training,
            tolerance=tolerance,
            backend=backend,
        )

    reporting.finish(make, report)
