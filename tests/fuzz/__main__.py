"""Runs a range of seeds on one backend, and prints each failure and the counts."""

import argparse
import sys
import time
import warnings
from collections import Counter

from tests.conftest import BACKENDS
from tests.fuzz.framework import load
from tests.fuzz.runner import Run


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, required=True)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 100), metavar=("START", "STOP"))
    parser.add_argument("--device", default="cpu", help="for torch and JAX, such as cuda")
    parser.add_argument("--traceback", action="store_true", help="print each failure's traceback too")
    options = parser.parse_args(arguments)
    if options.device != "cpu" and options.backend not in ("torch", "jax"):
        parser.error(f"--device is for torch and JAX, got it with {options.backend}")

    warnings.simplefilter("ignore", UserWarning)  # The frameworks' advice on odd models would bury the failures.
    framework, counts, started = load(options.backend, options.device), Counter(), time.process_time()
    for seed in range(*options.seeds):
        run = Run(framework, seed).run()
        counts.update(run.counts, **{"failed cases": int(bool(run.failures))})
        for failure in run.failures:
            print(f"{failure}\n{failure.traceback}" if options.traceback else failure, flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    print(f"{time.process_time() - started:.1f} s of CPU time")
    return int(counts["failed cases"] > 0)


if __name__ == "__main__":
    sys.exit(main())
