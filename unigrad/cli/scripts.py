"""The models and losses that the command line names as FILE.py:NAME or MODULE:NAME."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from unigrad import registry
from unigrad.arguments.models import Functional
from unigrad.errors import ArgumentError


class Scripts:
    """Those of one command. Each file runs once, so that a loss sees the very model that is defined beside it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def model(self, spec: str) -> Any:
        """The name is a function or a class that makes the model, or the model itself."""
        model = self._object(spec)
        if callable(model) and not registry.owner(model) and not isinstance(model, Functional):
            model = _with_mxnet(model)
        if not callable(model):
            raise ArgumentError(
                f"{spec} must give a model, got a value of type {type(model).__name__}. Return the model."
            )
        return model

    def loss(self, name: str | None) -> Any:
        return self._object(name) if name and ":" in name else name

    def last_line(self, error: BaseException) -> str | None:
        """The innermost place in these files that the error came through."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in self._modules]
        return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None

    def _object(self, spec: str) -> Any:
        source, _, name = spec.rpartition(":")
        if not source or not name.isidentifier():
            raise ArgumentError(f"Code is named as FILE.py:NAME or MODULE:NAME, got {spec!r}.")
        module = self._run(source) if source.lower().endswith(".py") else _imported(source)
        if not hasattr(module, name):
            raise ArgumentError(f"{source} must define {name!r}, but does not.")
        return getattr(module, name)

    def _run(self, source: str) -> ModuleType:
        path = Path(source).resolve()
        if path in self._modules:
            return self._modules[path]
        if not path.is_file():
            raise ArgumentError(f"There is no file {source!r}.")
        # Each file has a name of its own, as an original and its port are often both called model.py.
        loader = SourceFileLoader(f"_{len(self._modules)}_{path.stem}", str(path))
        try:
            code = loader.source_to_code(path.read_bytes(), str(path))
        except (SyntaxError, ValueError) as error:
            raise ArgumentError(f"{source!r} must be valid Python in UTF-8, but is not: {error}.") from None
        _forget_namesakes(path.parent, {earlier.parent for earlier in self._modules} - {path.parent})
        spec = importlib.util.spec_from_loader(loader.name, loader)
        assert spec
        module = self._modules[path] = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))  # As when it is run as a script.
        _with_mxnet(lambda: exec(code, vars(module)))
        return module


def _forget_namesakes(folder: Path, earlier: set[Path]) -> None:
    """A port's `import layers` must find the file beside the port, not the one imported from beside the original."""
    for home in earlier:
        shared = _importable(home) & _importable(folder)
        names = [name for name in sys.modules if name.partition(".")[0] in shared]
        for name in [name for name in names if _lies_in(sys.modules[name], home / name.partition(".")[0])]:
            del sys.modules[name]


def _importable(folder: Path) -> set[str]:
    return {entry.stem for entry in folder.iterdir() if entry.suffix == ".py" or entry.is_dir()}


def _lies_in(module: ModuleType, stem: Path) -> bool:
    """Whether it is the file `stem`.py, or a part of the package `stem`."""
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(Path(place).with_suffix("").is_relative_to(stem) for place in places if place)


def _imported(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")
    return _with_mxnet(lambda: importlib.import_module(name))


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
