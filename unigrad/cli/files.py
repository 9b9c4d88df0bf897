"""The arrays and the mapping that the command line reads."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from unigrad.errors import ArgumentError


def load_arrays(path: Path | None) -> Any:
    """One array; or of a .npz file with several, a tuple if they were saved by position and else a dict."""
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            found = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise ArgumentError(f"Cannot read {str(path)!r}: {error.strerror or error}.") from None
    except Exception as error:
        foreign = "it holds Python objects or is of another format, and is never unpickled"
        raise _not_arrays(path, foreign if "pickle" in str(error) else f"it is damaged ({error})") from None
    for name, array in found.items():
        if not isinstance(array, np.ndarray):
            raise _not_arrays(path, f"it is an archive with {name!r} in it, as torch.save writes")
        if array.dtype.kind not in "biufc":
            raise _not_arrays(path, f"it holds values of type {array.dtype}")
    if not found:
        raise _not_arrays(path, "it holds no array")
    return _arguments(path, found) if len(found) > 1 else next(iter(found.values()))


def _arguments(path: Path, arrays: dict[str, np.ndarray]) -> Any:
    positions = [f"arr_{i}" for i in range(len(arrays))]
    if set(arrays) == set(positions):
        return tuple(arrays[name] for name in positions)
    if positions[0] in arrays:
        raise ArgumentError(
            f"The arrays in {str(path)!r} must be saved all by position or all by name, got {list(arrays)}. "
            "Give numpy.savez each under the name of the model's argument."
        )
    return arrays


def _not_arrays(path: Path, cause: str) -> ArgumentError:
    return ArgumentError(f"{str(path)!r} must hold numeric arrays from numpy.save or numpy.savez, but {cause}.")


def load_mapping(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        mapping = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"Cannot read the mapping {str(path)!r} as JSON: {error}.") from None
    return {key or None: value for key, value in mapping.items()} if isinstance(mapping, dict) else mapping
