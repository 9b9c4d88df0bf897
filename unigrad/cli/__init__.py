"""The `unigrad` command."""

import typer

from unigrad.cli.compare import compare
from unigrad.cli.conformance import conformance
from unigrad.cli.doctor import doctor
from unigrad.cli.explain import explain

app = typer.Typer(help="One gradient API over four frameworks.", add_completion=False, pretty_exceptions_enable=False)
for command in (compare, explain, conformance, doctor):
    app.command()(command)


def main() -> None:
    app()
