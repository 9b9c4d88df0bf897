import typer

from unigrad.cli.conformance import conformance

typer.run(conformance)
