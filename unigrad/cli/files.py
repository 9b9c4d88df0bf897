"""What `unigrad compare` and `unigrad explain` read from their arguments, and how they end."""

import importlib
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NoReturn

import numpy as np
import typer

from unigrad import registry
from unigrad.arguments.models import Functional
from unigrad.errors import ArgumentError, UnigradError
from unigrad.reports.report import Report, cell, checked_path

Inputs = Annotated[Path, typer.Option("--input", help="A .npy file, or a .npz file of several arguments.")]
Targets = Annotated[Path | None, typer.Option(help="A .npy or .npz file for the loss.")]
Loss = Annotated[str | None, typer.Option(help="cross_entropy, binary_cross_entropy, mse, or FILE.py:FUNCTION.")]
Training = Annotated[bool, typer.Option("--training", help="Run in training mode.")]
Destination = Annotated[Path | None, typer.Option("--report", help="Also write the report to a .html or .json file.")]
BackendName = Annotated[str | None, typer.Option("--backend", help="The framework of a plain function.")]


def finish(make: Callable[[], Report], destination: Path | None) -> NoReturn:
    """Exits 0 if the report is ok, 1 if not, and 2 with one line if there is no report."""
    try:
        if destination:
            checked_path(destination)
        with redirect_stdout(sys.stderr):  # What the user's code prints.
            report = make()
        typer.echo(str(report))
        if destination:
            report.save(destination)
    except (Exception, SystemExit) as error:  # Either would otherwise pass for a verdict.
        typer.echo(f"error: {cell(_cause(error))}", err=True)
        raise typer.Exit(2) from None
    raise typer.Exit(0 if report.ok else 1)


def _cause(error: BaseException) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, UnigradError):
        return text
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in _loaded]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{place}: {text[:500]}"


_loaded: dict[str, Any] = {}  # The users' modules, by file.


def load_object(spec: str) -> Any:
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise ArgumentError(f"Code is named as FILE.py:NAME or MODULE:NAME, got {spec!r}.")
    module = _run_file(Path(source)) if source.endswith(".py") else _imported(source)
    if not hasattr(module, name):
        raise ArgumentError(f"{source} must define {name!r}, but does not.")
    return getattr(module, name)


def _imported(name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")
    return _with_mxnet(lambda: importlib.import_module(name))


def _run_file(path: Path) -> Any:
    file = str(path.resolve())
    if not path.is_file():
        raise ArgumentError(f"There is no file {str(path)!r}.")
    spec = importlib.util.spec_from_file_location(f"_{len(_loaded)}_{path.stem}", file)
    assert spec and spec.loader
    # Each file has a name of its own, as an original and its port are often both called model.py.
    module = _loaded[file] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(Path(file).parent))  # As when it is run as a script.
    _with_mxnet(lambda: spec.loader.exec_module(module))  # type: ignore[union-attr]
    return module


def _with_mxnet(action: Callable[[], Any]) -> Any:
    """A plain `import mxnet` fails on a current NumPy. `ug.load` mends that, and the code gets a second try."""
    try:
        return action()
    except (AttributeError, ImportError) as error:
        frames = traceback.walk_tb(error.__traceback__)
        if "mxnet" in sys.modules or not any(frame.f_globals.get("__name__") == "mxnet" for frame, _ in frames):
            raise
    for name in [name for name in sys.modules if name.startswith("mxnet.")]:
        del sys.modules[name]
    registry.load("mxnet")
    return action()


def load_model(spec: str) -> Any:
    """The name is a function or a class that makes the model, or the model itself."""
    found = load_object(spec)
    model = (
        found if registry.owner(found) or isinstance(found, Functional) or not callable(found) else _with_mxnet(found)
    )
    if not callable(model):
        raise ArgumentError(f"{spec} must give a model, got a value of type {type(model).__name__}. Return the model.")
    return model


def load_loss(name: str | None) -> Any:
    return load_object(name) if name and ":" in name else name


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
        pickled = "pickle" in str(error)
        cause = (
            "it holds Python objects or is of another format, and is never unpickled"
            if pickled
            else f"it is damaged ({error})"
        )
        raise _not_arrays(path, cause) from None
    for name, array in found.items():
        if not isinstance(array, np.ndarray):
            raise _not_arrays(path, f"it is an archive with {name!r} in it, as torch.save writes")
        if array.dtype.kind not in "biufc":
            raise _not_arrays(path, f"it holds values of type {array.dtype}")
    if len(found) < 2:
        if not found:
            raise _not_arrays(path, "it holds no array")
        return next(iter(found.values()))
    positions = [f"arr_{i}" for i in range(len(found))]
    return tuple(found[name] for name in positions) if set(found) == set(positions) else found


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
