"""The cases. Importing a module declares its checks."""

from . import arguments, composition, factored, layers, misuse, operators, pitfalls, prepared, promises, results, slopes

__all__ = [
    "arguments",
    "composition",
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
