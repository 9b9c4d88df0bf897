"""`unigrad doctor`."""

import importlib.util
import platform
from importlib import metadata

import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import unigrad as ug
from unigrad import registry


def doctor() -> None:
    """List the frameworks, versions and devices found. Exits 1 if one is installed but does not work."""
    table = Table("backend", "version", "devices", "status")
    advice, broken = [], False
    for name, plugin in registry.plugins().items():
        if not importlib.util.find_spec(plugin.framework):
            row = ("-", "-", "not installed")
            advice.append(f"{name}: {plugin.install}")
        else:
            try:
                row = (*_examine(name), "ok")
            except Exception as error:  # A broken install can raise anything.
                row, broken = ("-", "-", "broken"), True
                advice.append(f"{name}: {type(error).__name__}: {error}\n  To install it again: {plugin.install}")
        table.add_row(*map(Text, (name, *row)))
    console = Console(highlight=False, markup=False)
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in ("unigrad", "numpy"))
    console.print(f"{versions}, Python {platform.python_version()}", table)
    for line in advice:
        console.print(Text(line), soft_wrap=True)
    raise typer.Exit(int(broken))


def _examine(name: str) -> tuple[str, str]:
    """The framework's version and devices, once it has differentiated a function."""
    from unigrad.conformance import load_kit

    slope = ug.input_grad(lambda x: x * x, np.array([3.0], "float32"), backend=name)
    if slope != 6:
        raise ArithmeticError(f"the slope of x * x at 3 came out as {slope}")
    return str(ug.load(name).__version__), ", ".join(load_kit(name).devices())
