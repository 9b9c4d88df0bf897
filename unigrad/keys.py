"""Cache keys for values that may not be hashable."""

from collections.abc import Hashable
from typing import Any


class Same:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def static_key(value: Any) -> Hashable:
    if type(value) in (list, tuple):  # By what it holds now.
        return type(value), *map(static_key, value)
    if type(value) is dict:
        return dict, *map(static_key, value.items())
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return id(type(value)), value  # 1, 1.0 and True are equal.
