"""Masks that a model library hides on an input array, as Keras does. A copy, a slice or a trace would lose them."""

from collections.abc import Mapping, Sequence
from typing import Any

from unigrad import registry
from unigrad.contract.backend import Array, Backend


def find(backend: Backend, leaves: Sequence[Any]) -> dict[int, Array]:
    """By the leaf's position."""
    return {
        position: mask
        for library in _libraries(backend)
        for position, leaf in enumerate(leaves)
        if backend.is_array(leaf) and backend.is_array(mask := library.get_mask(leaf))
    }


def attach(backend: Backend, leaves: Sequence[Any], masks: Mapping[int, Array]) -> None:
    for library in _libraries(backend):
        for position, mask in masks.items():
            library.set_mask(leaves[position], mask)


def _libraries(backend: Backend) -> list[Any]:
    guests = registry.imported_guests()
    return [guest for guest in guests if hasattr(guest, "get_mask") and guest.active_backend() == backend.name]
