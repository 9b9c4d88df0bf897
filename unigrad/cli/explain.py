"""`unigrad explain`."""

from typing import Annotated

import typer

from unigrad.cli import files
from unigrad.diagnosis.explain import explain as explain_model
from unigrad.reports.report import Report


def explain(
    model: Annotated[str, typer.Argument(help="FILE.py:NAME of a function that builds the model.")],
    inputs: files.Inputs,
    targets: files.Targets = None,
    loss: files.Loss = None,
    params: Annotated[list[str] | None, typer.Option(help="A name or a glob; repeat for several.")] = None,
    training: files.Training = False,
    backend: files.BackendName = None,
    report: files.Destination = None,
) -> None:
    """Show the way that the gradient takes. Exits 0 if it flows everywhere, 1 if not, 2 on bad use."""

    def make() -> Report:
        x, y, objective = files.load_arrays(inputs), files.load_arrays(targets), files.load_loss(loss)
        mode = training or None
        return explain_model(
            files.load_model(model), x, y, loss=objective, params=params or None, training=mode, backend=backend
        )

    files.finish(make, report)
