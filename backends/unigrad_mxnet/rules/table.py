"""The form that all rules are kept in."""

from collections.abc import Callable
from typing import TypeVar

Rule = TypeVar("Rule")


class Table(dict[str, Rule]):
    """Operator's name -> its rule."""

    def register(self, *names: str) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return add
