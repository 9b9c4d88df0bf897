"""Check that the ways of a cell agree, then time them in turns and take their peak memory."""

import ctypes
import gc
import statistics
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unigrad import host

from .cell import OURS

SHORTEST_TURN = 0.003  # seconds; a quicker way is repeated within its turn
FAR_SLOWER = 2.0  # than the best way in its role
ROUNDS = range(3, 16)
SAMPLED = 20_000  # elements compared in each array


def measure(cell, wait, *, seconds, thorough, peak=None):
    """Way name -> its role and either `seconds` and `bytes`, or `error`. No `seconds`: check only."""
    peak = peak or peak_memory
    ways = [way for way in cell.ways() if thorough or not way.thorough_only]
    rows = {way.name: {"role": way.role} for way in ways}
    runs = {}
    reference = None
    for way in sorted(ways, key=lambda way: way.role in OURS):
        try:
            values = _sample(wait(way.run()))
            if way.role != "batch" and not cell.memory_only:
                if reference is None and way.role in OURS:
                    raise ValueError("no peer ran, so there is no reference value")
                reference = reference or values
                check_agreement(values, reference, cell.tolerance)
        except Exception as error:
            rows[way.name]["error"] = describe(error)
            rows[way.name]["traceback"] = traceback.format_exc()
        else:
            runs[way.name] = lambda run=way.run: wait(run())
    if seconds and cell.memory_only:
        for name, run in runs.items():
            start = time.perf_counter()
            rows[name] |= {"bytes": peak(run), "seconds": time.perf_counter() - start}
    elif seconds:
        _time_in_turns(runs, rows, seconds, peak)
    return rows


def describe(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _time_in_turns(runs, rows, seconds, peak):
    def best_in_role(name):
        return min(rows[other]["seconds"] for other in runs if rows[other]["role"] == rows[name]["role"])

    for name, run in runs.items():
        rows[name]["seconds"] = _time(run, 1)
        if rows[name]["seconds"] < SHORTEST_TURN:  # one quick run is mostly noise
            rows[name]["seconds"] = min(_time(run, 1) for _ in range(3))
    turns = {name: [] for name in runs if rows[name]["seconds"] <= FAR_SLOWER * best_in_role(name)}
    repeats = {name: max(1, round(SHORTEST_TURN / rows[name]["seconds"])) for name in turns}
    # A way that takes longer than the whole box keeps the one run that it has had.
    timed = [name for name in turns if rows[name]["seconds"] < seconds or rows[name]["role"] in OURS]
    deadline = time.perf_counter() + seconds
    for done in range(ROUNDS.stop if timed else 0):
        if done >= ROUNDS.start and time.perf_counter() > deadline:
            break
        # Each round starts elsewhere, so that no way always inherits the same neighbour's caches.
        for name in np.roll(timed, done):
            turns[name].append(_time(runs[name], repeats[name]))
    for name in timed:
        rows[name]["seconds"] = statistics.median(turns[name])
    for name in turns:
        rows[name]["runs"] = max(1, len(turns[name]) * repeats[name])
        if rows[name]["seconds"] == best_in_role(name):
            rows[name]["bytes"] = peak(runs[name])


def _time(run, repeats):
    # With a framework loaded, one full collection takes longer than most of the calls.
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        return (time.perf_counter() - start) / repeats
    finally:
        gc.enable()


def peak_memory(run):
    """How far one run lifts the resident set, whoever allocates. Linux with glibc only, else None."""
    host.spare.clear()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    except OSError:
        return None
    before = _high_water()
    run()
    return _high_water() - before


def _high_water():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def _sample(result):
    """(size, evenly spread elements) for each array: a whole result can take gigabytes."""
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [leaf for item in result for leaf in _sample(item)]
    if hasattr(result, "asnumpy"):
        result = result.asnumpy()
    values = np.asarray(result.detach().cpu() if hasattr(result, "detach") else result)
    places = np.linspace(0, values.size - 1, min(values.size, SAMPLED)).astype(int)
    return [(values.size, values.flat[places].astype(float))]


def check_agreement(values, reference, tolerance):
    """Pair arrays by size and value, since each peer lists the parameters in an order of its own."""
    if sorted(size for size, _ in values) != sorted(size for size, _ in reference):
        raise ValueError("wrong value: the arrays differ in number or size from the reference")
    # Some gradients are zero but for rounding, such as that of attention's key bias.
    floor = 1e-3 * max(np.linalg.norm(wanted) for _, wanted in reference)
    left = list(values)
    for size, wanted in reference:
        gaps = [np.linalg.norm(got - wanted) if count == size else np.inf for count, got in left]
        nearest = int(np.argmin(gaps))
        error = gaps[nearest] / (np.linalg.norm(wanted) + floor)
        if not error <= tolerance:
            raise ValueError(f"wrong value: an array of {size} elements is off by {error:.1e}")
        del left[nearest]
