"""The benchmark's own logic: a wrong or failing way must never count as a fast one."""

import numpy as np

from .cell import Cell, Way
from .measure import measure
from .results import Result
from .targets import Target, speedup


def test_wrong_and_failing_ways_are_marked_and_the_rest_go_on():
    right = [np.arange(4.0), np.ones(4)]
    ways = [
        Way("reference", "eager", lambda: right),
        Way("reordered", "compiled", lambda: {"b": right[1], "a": right[0]}),
        Way("raises", "compiled", lambda: 1 / 0),
        Way("off", "direct", lambda: [right[0], 1.01 * right[1]]),
        Way("nan", "prepared", lambda: [right[0], np.nan * right[1]]),
        Way("short", "numpy", lambda: right[:1]),
    ]
    rows = measure(Cell("call", "model", "tiny", lambda: ways), lambda result: result, seconds=0, thorough=False)
    assert [name for name, row in rows.items() if "error" in row] == ["raises", "off", "nan", "short"]


def test_a_target_takes_the_fastest_peer_and_a_failed_cell_misses_it():
    def result(model, **ours):
        peers = {"a": {"role": "eager", "seconds": 8}, "b": {"role": "eager", "seconds": 4}}
        return Result("group", "torch", "call", model, "small", ways={"ours": {"role": "direct", **ours}, **peers})

    fast, slow, failed = result("fast", seconds=1), result("slow", seconds=4), result("failed", error="no")
    mean = Target("", speedup("direct", "eager"), at_least=1.9, mean=True)
    assert mean.judge([fast, slow]) == ("met", "2.00x over 2 cells", [])
    assert mean.judge([fast, slow, failed])[0] == "missed"
    assert mean.judge([])[0] == "not measured"
    verdict, _, short = Target("", speedup("direct", "eager"), at_least=1.9).judge([fast, slow])
    assert (verdict, short) == ("missed", ["torch call slow small (1.00)"])
