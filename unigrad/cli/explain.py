"""`unigrad explain`."""

from typing import Annotated

import typer

from unigrad.cli import files, reporting
from unigrad.cli.scripts import Scripts
from unigrad.diagnosis.explain import explain as explain_model
from unigrad.reports.report import Report


def explain(
    model: Annotated[str, typer.Argument(help="FILE.py:NAME of a function that builds the model.")],
    inputs: reporting.Inputs,
    targets: reporting.Targets = None,
    loss: reporting.Loss = None,
    params: Annotated[list[str] | None, typer.Option(help="A name or a glob; repeat for several.")] = None,
    training: reporting.Training = False,
    backend: reporting.BackendName = None,
    report: reporting.Destination = None,
) -> None:
    """Show the way that the gradient takes. Exits 0 if it flows everywhere, 1 if not, 2 on bad use."""

    def make(scripts: Scripts) -> Report:
        x, y = map(files.load_arrays, (inputs, targets))
        built, objective = scripts.model(model), scripts.loss(loss)
        return explain_model(
            built, x, y, loss=objective, params=params or None, training=training or None, backend=backend
        )

    reporting.finish(make, report)
