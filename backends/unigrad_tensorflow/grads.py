"""A `Grads` that survives `tf.nest`, and so `tf.function`, `tf.while_loop` and `Strategy.run`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from unigrad.errors import UnsupportedError
from unigrad.grads import Grads, Source


class _Name(str):
    """`tf.nest` rebuilds a mapping from its items alone, so the keys carry the rest."""

    source: Source
    had_norms: bool


class NestableGrads(Grads):
    __supported_by_tf_nest__ = True  # Or it warns, as of every read-only mapping.

    def __init__(self, entries: Iterable[tuple[_Name, Any]]) -> None:
        self._entries = dict(entries)
        first: Any = next(iter(self._entries))
        self.source, self._had_norms, self._sample_norms = first.source, first.had_norms, None

    @staticmethod
    def of(grads: Grads) -> NestableGrads:
        names = [_Name(name) for name in grads]
        for name in names:
            name.source, name.had_norms = grads.source, grads.sample_norms is not None
        nestable = NestableGrads(zip(names, grads.values(), strict=True))
        nestable._sample_norms = grads.sample_norms
        return nestable

    @property
    def _norms_at_hand(self) -> Any:
        return self._sample_norms

    @property
    def sample_norms(self) -> Any:  # type: ignore[override]
        if self._had_norms and self._sample_norms is None:
            raise UnsupportedError(
                "TensorFlow carries only the entries of a mapping out of tf.function, so .sample_norms "
                "stayed behind. Return it beside the gradients: `return grads, grads.sample_norms`."
            )
        return self._sample_norms
