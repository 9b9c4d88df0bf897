"""Steps into the calls of a model's layers, which NNX and Equinox have no hooks for."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from unigrad import errors
from unigrad.contract.module import Run
from unigrad_jax import closures, private

# Whether a layer's call with these arguments normalises by the batch.
MixesSamples = Callable[[Any, tuple[Any, ...], dict[str, Any]], bool]

_watchers: ContextVar[tuple["Watcher", ...]] = ContextVar("watchers", default=())


class Watcher:
    """What a `Run` asks of each layer's call."""

    def __init__(self, run: Run, mixes_samples: MixesSamples) -> None:
        self._run, self._mixes_samples = run, mixes_samples
        self._trace = private.current_trace()
        self._depth = len(_watchers.get())

    def call(self, name: str, layer: Any, method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._run.sample is not None and self._mixes_samples(layer, args, kwargs):
            raise errors.batch_statistics(name or type(layer).__name__)
        output = method(*args, **kwargs)
        if not self._run.hooks(name):
            return output
        return private.outside_vmap(functools.partial(self._report, name, layer), (args, output), self._trace)

    def _report(self, name: str, layer: Any, args: Any, output: Any) -> Any:
        assert self._run.on_layer is not None
        result = self._run.on_layer(name, layer, args, output)
        if private.current_trace() is self._trace or result is output:
            return result
        raise errors.UnsupportedError(
            f"A chosen layer must hand its output on, but {name!r} runs inside a transform that lets nothing "
            "out, such as jax.checkpoint or jax.grad. Choose a layer around that transform."
        )

    def attach(self, name: str, copy: Any) -> None:
        """Make a layer's own copy report here. The mark is its class, which outlives a trip through `vmap`."""
        object.__setattr__(copy, "__class__", _reporting(copy.__class__, name, self._depth))

    @contextmanager
    def active(self) -> Iterator[None]:
        with closures.holding(_watchers, (*_watchers.get(), self)):
            if self._run.on_layer:  # An activation cannot leave a jitted function, and a cached one runs no hook.
                private.disable_jit()
            yield


@functools.cache  # JAX keeps every pytree class for good, so a class for each call would leak.
def _reporting(kind: Any, name: str, depth: int) -> type:
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        method, watchers = functools.partial(kind.__call__, self), _watchers.get()
        if depth >= len(watchers):  # The copy was kept beyond its pass.
            return method(*args, **kwargs)
        return watchers[depth].call(name, self, method, args, kwargs)

    members = {"__call__": __call__, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), members)
