"""The `unigrad` command."""

import typer

from unigrad.cli.conformance import conformance
from unigrad.cli.doctor import doctor

app = typer.Typer(help="One gradient API over four frameworks.", add_completion=False, pretty_exceptions_enable=False)
for command in (conformance, doctor):
    app.command()(command)


def main() -> None:
    app()
