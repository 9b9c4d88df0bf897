"""A target is a bound on a figure, in every cell or as a geometric mean."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import geometric_mean


def ratio(top, bottom):
    return None if top is None or not bottom else top / bottom


def speedup(role, *peers):
    """The figure: how many times as fast `role` is as the fastest of `peers`."""
    return lambda result: ratio(result.seconds(*peers), result.seconds(role))


def cost(role, *peers):
    """The figure: how many times as long `role` takes as the fastest of `peers`."""
    return lambda result: ratio(result.seconds(role), result.seconds(*peers))


@dataclass(frozen=True)
class Target:
    text: str
    figure: Callable
    at_least: float | None = None
    at_most: float | None = None
    mean: bool = False
    where: Callable = lambda result: True
    unit: str = "x"

    @property
    def bound(self):
        side = f"at least {self.at_least:g}" if self.at_most is None else f"at most {self.at_most:g}"
        return f"{side}{self.unit}, {'geometric mean' if self.mean else 'every cell'}"

    def holds(self, value):
        return value >= self.at_least if self.at_most is None else value <= self.at_most

    def judge(self, results):
        """(verdict, what was measured, the cells that fall short). A failed cell misses the target."""
        results = [result for result in results if self.where(result)]
        failed = [f"{result.label} (failed)" for result in results if result.failure]
        figures = {result.label: self.figure(result) for result in results if not result.failure}
        figures = {label: value for label, value in figures.items() if value is not None}
        if not figures:
            return "missed" if failed else "not measured", "", failed
        if self.mean:
            value = geometric_mean(figures.values())
            measured, short = f"{value:.2f}{self.unit} over {len(figures)} cells", []
        else:
            value = (min if self.at_most is None else max)(figures.values())
            short = [f"{label} ({v:.2f})" for label, v in figures.items() if not self.holds(v)]
            measured = f"{len(figures) - len(short)} of {len(figures)} cells; worst {value:.2f}{self.unit}"
        return "met" if self.holds(value) and not failed else "missed", measured, failed + short
