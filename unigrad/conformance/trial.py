"""The tools of a check: build a case natively, make a call, and hold the result against the answer."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import optree

import unigrad as ug

from .case import Case
from .kit import Function, Kit
from .oracle import oracle

# Relative. Single precision must still show an error of 0.1%.
TOLERANCE = {"float64": 2e-7, "float32": 2e-4, "complex64": 2e-4, "float16": 1e-2, "bfloat16": 6e-2}


class Mismatch(AssertionError):
    """The backend did something other than what unigrad promises."""


def require(condition: Any, complaint: str) -> None:
    if not condition:
        raise Mismatch(complaint)


def in_fresh_process(script: str, *arguments: str, **environment: str) -> None:
    """For what is settled once in a process: imports, and Keras's backend."""
    command = [sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    require(done.returncode == 0, done.stderr[-2000:])


def _pairs(got: Any, expected: Any, path: str) -> Iterator[tuple[str, Any, np.ndarray]]:
    """The leaves of two nests side by side. The nests must have one structure."""
    if expected is None:
        require(got is None, f"{path} should be None, and is a {type(got).__name__}")
    elif isinstance(expected, Mapping):
        require(isinstance(got, Mapping), f"{path} should be a mapping, and is a {type(got).__name__}")
        require(set(got) == set(expected), f"{path} should have the keys {list(expected)}, and has {list(got)}")
        for key, part in expected.items():
            yield from _pairs(got[key], part, f"{path}[{key!r}]")
    elif isinstance(expected, tuple | list):
        fits = isinstance(got, type(expected)) and len(got) == len(expected)
        require(fits, f"{path} should be a {type(expected).__name__} of {len(expected)}, and is {got!r}")
        for index, part in enumerate(expected):
            yield from _pairs(got[index], part, f"{path}[{index}]")
    else:
        yield path, got, np.asarray(expected)


def _same(before: Any, after: Any) -> bool:
    if isinstance(before, np.ndarray):
        return isinstance(after, np.ndarray) and before.tobytes() == after.tobytes()
    return not isinstance(after, np.ndarray) and bool(before == after)


class Trial:
    def __init__(self, kit: Kit, prepared: bool = False) -> None:
        self.kit = kit
        self.ops = kit.ops
        self.prepared = prepared

    def array(self, values: Any, dtype: str = "float32") -> Any:
        """A native array. Integer NumPy arrays stay integers."""
        if isinstance(values, np.ndarray) and values.dtype.kind == "i":
            return self.kit.array(values)
        return self.kit.array(np.asarray(values), dtype)

    def arrays(self, nest: Any, dtype: str = "float32") -> Any:
        return optree.tree_map(lambda x: self.array(x, dtype) if isinstance(x, np.ndarray) else x, nest)

    def build(self, case: Case) -> Subject:
        return Subject(self, case)

    def bind(self, op: Function, model: Any, **options: Any) -> Function:
        """`op` as a function of the data, direct or prepared."""
        return ug.prepare(op, model, **options) if self.prepared else partial(op, model, **options)

    def match(self, got: Any, expected: Any, dtype: str = "float32", numpy: bool = False, like: str = "") -> None:
        """Structure, kind of array, dtype, device, shape and values. `like` names a coarser tolerance."""
        if isinstance(got, list) and isinstance(expected, tuple) and self.kit.flavour in self.kit.traced:
            got = tuple(got)  # tracing may turn a model's tuple of outputs into a list
        pairs = list(_pairs(got, expected, "result"))
        scale = max((np.abs(np.nan_to_num(want)).max(initial=0) for *_, want in pairs), default=0)
        tolerance = TOLERANCE[like or dtype]
        for path, leaf, want in pairs:
            values = self._host(path, leaf, dtype) if numpy else self._native(path, leaf, dtype)
            fits = values.shape == want.shape or (want.ndim == 0 and values.shape == self.kit.scalar_shape)
            require(fits, f"{path} should have the shape {want.shape}, and has {values.shape}")
            # An element that is small by cancellation carries the rounding of the larger ones.
            close = np.isclose(values, want, tolerance, tolerance * scale / 5, equal_nan=True)
            if not close.all():
                at = tuple(int(index) for index in np.argwhere(~close)[0])
                right = np.broadcast_to(want, values.shape)[at]
                raise Mismatch(
                    f"{path} at {at} should be {right:.7g}, and is {values[at]:.7g} "
                    f"({(~close).sum()} of {close.size} differ)"
                )

    def _host(self, path: str, leaf: Any, dtype: str) -> np.ndarray:
        require(isinstance(leaf, np.ndarray | np.generic), f"{path} should be NumPy, and is {type(leaf)}")
        require(leaf.dtype == dtype, f"{path} should be {dtype}, and is {leaf.dtype}")
        return np.asarray(leaf)

    def _native(self, path: str, leaf: Any, dtype: str) -> np.ndarray:
        found, wanted = self.kit.describe(leaf), (dtype, self.kit.device)
        require(found, f"{path} should be a dense native array, and is {type(leaf)}")
        require(found == wanted, f"{path} should be {wanted}, and is {found}")
        require(not self.kit.history(leaf), f"{path} still has autograd history")
        return self.kit.numpy(leaf)

    def _state(self, model: Any, data: Any) -> dict[str, Any]:
        state = self.kit.state(model)
        for index, leaf in enumerate(optree.tree_leaves(data)):
            if isinstance(leaf, np.ndarray):
                state[f"input {index}"] = leaf.copy()
            elif self.kit.describe(leaf):
                state[f"input {index}"] = self.kit.numpy(leaf)
                state[f"history of input {index}"] = self.kit.history(leaf)
        return state

    def changes(self, before: dict[str, Any], model: Any, data: Any = ()) -> list[str]:
        after = self._state(model, data)
        return sorted(key for key in before | after if not _same(before.get(key), after.get(key)))

    @contextmanager
    def unchanged(self, model: Any, data: Any = ()) -> Iterator[None]:
        before = self._state(model, data)
        try:
            yield
        finally:
            changed = self.changes(before, model, data)
            require(not changed, f"the call changed {', '.join(changed)}")

    def expect(self, expected: Any, op: Function, model: Any, *data: Any, **options: Any) -> Any:
        """Two calls give `expected` in float32, and change nothing."""
        with self.unchanged(model, data):
            call = self.bind(op, model, **options)
            first, second = call(*data), call(*data)
        self.match(first, expected)
        self.match(second, expected)
        return second

    @contextmanager
    def raises(self, kind: type[BaseException] | tuple[type[BaseException], ...], *words: str) -> Iterator[None]:
        """A unigrad error of this kind, whose message holds the words."""
        try:
            yield
        except (Mismatch, ug.UnsupportedError):
            raise
        except Exception as error:
            if not (isinstance(error, ug.UnigradError) and isinstance(error, kind)):
                raise Mismatch(f"should raise unigrad's {kind}, and raised {error!r}") from error
            missing = [word for word in words if word not in str(error)]
            require(not missing, f"the message should mention {missing}: {error}")
        else:
            raise Mismatch(f"should raise {kind}, and returned")

    def refuses(self, kind: Any, words: str, op: Function, model: Any, *data: Any, **options: Any) -> None:
        """The call raises, names each of the space-separated words, and changes nothing."""
        with self.unchanged(model, data), self.raises(kind, *words.split()):
            self.bind(op, model, **options)(*data)


class Subject:
    """A case's native model and first batch."""

    def __init__(self, trial: Trial, case: Case) -> None:
        kit = trial.kit
        self.trial, self.case, self.oracle = trial, case, oracle(case)
        self.x, self.y = self.batch(0)
        self.options = {"training": True} if case.training else {}
        if case.net.layers or kit.flavour != kit.flavours[0]:
            example = self.x if isinstance(self.x, tuple) else (self.x,)
            self.model = kit.build(case.net, case.net.weights(self.oracle.weights), example, case.dtype)
        else:
            self.model = partial(case.net.forward, kit.ops)

    def batch(self, draw: int) -> tuple[Any, Any]:
        data = oracle(self.case, draw)
        inputs = data.inputs[0] if len(data.inputs) == 1 else data.inputs
        return self.trial.arrays((inputs, data.targets), self.case.dtype)

    @cached_property
    def layout(self) -> dict[str, np.ndarray]:
        """For each native parameter, where its elements stand in the case's flat weights: read off the
        values, which all differ. This also checks `ug.parameters` for its names and that none is lost."""
        places = {value: place for place, value in enumerate(self.oracle.weights)}
        slots = [(name, key) for name, key, shape, _ in self.case.net.slots() for _ in range(int(np.prod(shape)))]
        layout = {}
        for name, array in ug.parameters(self.model).items():
            values = self.trial.kit.numpy(array)
            require(all(float(v) in places for v in values.flat), f"{name} does not hold the weights it was given")
            layout[name] = np.array([places[float(v)] for v in values.flat]).reshape(values.shape)
            layer = self.case.net.owner(name.split(".")[0]) if name.split(".")[0] in self.case.net.layers else None
            require(layer == slots[layout[name].flat[0]][0], f"{name} is not named after its layer")
        listed = [int(place) for index in layout.values() for place in index.flat]
        require(len(listed) == len(set(listed)), f"a weight is listed twice among {list(layout)}")
        lost = {slots[place] for place in set(range(len(slots))) - set(listed) if slots[place][1] != "spare_bias"}
        require(not lost, f"{sorted(lost)} are missing from {list(layout)}")
        return layout

    def named(self, flat: np.ndarray, only: Callable[[str], bool] | str = "") -> dict[str, np.ndarray]:
        """An answer whose last axis runs over the flat weights, by native name and in native layout."""
        keep = only if callable(only) else lambda name: name.startswith(only)
        return {name: flat[..., index] for name, index in self.layout.items() if keep(name)}

    def flat(self, flat: np.ndarray) -> np.ndarray:
        """The same in the order of `Grads.flatten`."""
        return flat[..., np.concatenate([index.ravel() for index in self.layout.values()])]

    def name(self, layer: str, key: str) -> str:
        """The native name of one weight."""
        start = next(place.start for *slot, _, place in self.case.net.slots() if slot == [layer, key])
        return next(name for name, index in self.layout.items() if start in index)

    def expect(self, expected: Any, op: Function, **options: Any) -> Any:
        """`Trial.expect` with the case's model, data and loss."""
        options = {"loss": self.case.loss, **self.options, **options}
        return self.trial.expect(expected, op, self.model, self.x, self.y, **options)

    def refuses(self, kind: Any, words: str, op: Function, **options: Any) -> None:
        options = {"loss": self.case.loss, **self.options, **options}
        self.trial.refuses(kind, words, op, self.model, self.x, self.y, **options)
