"""Ctrl-C at a chosen line, and a fork at a chosen point."""

import gc
import multiprocessing
import sys
import threading

import numpy as np

OURS = ("unigrad", "contextlib")


def interrupted(call, stop, packages=OURS):
    """Raises Ctrl-C at the line with this index, of those that run in these packages. Returns them, and the error."""
    lines = []

    def trace(frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(packages) or frame.f_code.co_name == "__del__":
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) - 1 == stop:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return lines, error
    finally:
        sys.settrace(None)
    return lines, None


def evenly(tries):
    return lambda lines: np.unique(np.linspace(0, len(lines) - 1, tries).astype(int))


def check_unchanged(call, state, choose, packages=OURS):
    """`state()` is the same after an interrupt at each index that `choose(lines)` gives."""
    call()
    lines, before = interrupted(call, None, packages)[0], state()
    for stop in choose(lines):
        error = interrupted(call, stop, packages)[1]  # Its traceback keeps every frame alive, as a notebook does.
        assert state() == before, lines[stop]
        del error
        gc.collect(0)
        assert state() == before, lines[stop]


def forked_during(call, child):
    """The exit code of `child`, forked while another thread runs `call(pause)` and waits in `pause(value)`."""
    inside, forked = threading.Event(), threading.Event()

    def pause(value):
        inside.set()
        forked.wait(60)
        return value

    thread = threading.Thread(target=call, args=(pause,))
    thread.start()
    inside.wait(60)
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    forked.set()
    thread.join()
    process.join(30)
    process.kill()
    return process.exitcode
