"""The cases. Importing a module declares its checks."""

from . import (
    arguments,
    composition,
    devices,
    factored,
    layers,
    misuse,
    operators,
    pitfalls,
    prepared,
    promises,
    results,
    slopes,
)

__all__ = [
    "arguments",
    "composition",
    "devices",
    "factored",
    "layers",
    "misuse",
    "operators",
    "pitfalls",
    "prepared",
    "promises",
    "results",
    "slopes",
]
