"""The cases. Importing a module declares its checks."""

from . import (  # noqa: F401
    arguments,
    bound,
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
