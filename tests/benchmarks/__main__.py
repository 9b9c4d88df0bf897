"""Measure unigrad beside its peers, one process for each backend, and write docs/benchmarks.md."""

import argparse
import subprocess
import sys
import uuid
from pathlib import Path

from . import groups, plot, report, results, worker
from .cell import BACKENDS, GPU_BACKENDS
from .specs import SIZES

ROOT = Path(__file__).parents[2]


def parse():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("--backend", nargs="+", choices=BACKENDS)
    add("--device", choices=("cpu", "gpu"), default="cpu", help="gpu is for torch and JAX, and has a page of its own")
    add("--group", nargs="+", choices=list(groups.load()))
    add("--call", nargs="+", help="such as input_grad")
    add("--model", nargs="+", help="such as mlp, cnn or transformer")
    add("--size", nargs="+", choices=("tiny", *SIZES))
    add("--seconds", type=float, default=0.4, help="time box for the repeats of one cell")
    add("--thorough", action="store_true", help="add the peers that take long to compile or run")
    add("--check", action="store_true", help="compare values on tiny models; time and report nothing")
    add("--report", action="store_true", help="only write the report, from the results saved so far")
    add("--verbose", action="store_true", help="print the traceback of each way that fails")
    add("--folder", type=Path, help="where results are kept (default: build/benchmarks)")
    add("--worker", choices=BACKENDS, help=argparse.SUPPRESS)
    add("--run", default=uuid.uuid4().hex, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.size = options.size or (["tiny"] if options.check else SIZES)
    backends = BACKENDS if options.device == "cpu" else GPU_BACKENDS
    options.backend = options.backend or backends
    if not set(options.backend) <= set(backends):
        parser.error(f"--device gpu is for {' and '.join(backends)}")
    options.page = "benchmarks" if options.device == "cpu" else "benchmarks-gpu"
    options.folder = options.folder or ROOT / "build" / ("benchmarks-check" if options.check else options.page)
    options.folder = options.folder.resolve()
    if options.check:
        options.seconds = 0
    if not options.worker and not any(any(worker.chosen_cells(b, options)) for b in options.backend):
        parser.error("the filters select no cell")
    return options


def this_run(options):
    return [result for result in results.read(options.folder) if result.run == options.run]


def run_backend(backend, options):
    """Start a new process after each crash, while that gets further. True if the last one ended well."""
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--worker", backend, "--run", options.run]
    while True:
        before = len(this_run(options))
        status = subprocess.run([*command, "--folder", str(options.folder)], cwd=ROOT).returncode
        if status:
            print(f"The {backend} process ended with status {status}.", flush=True)
        if not status or len(this_run(options)) == before:
            return not status


def main():
    options = parse()
    if options.worker:
        return worker.work(options.worker, options)
    finished = [] if options.report else [run_backend(backend, options) for backend in options.backend]
    if not options.check:
        timed = [result for result in results.read(options.folder) if result.size in SIZES]
        report.write(timed, ROOT / "docs" / f"{options.page}.md")
        if options.device == "cpu":
            plot.draw(timed, ROOT / "docs" / "img" / "benchmarks.png")
    failed = [result for result in this_run(options) if result.failure]
    for result in failed:
        print(f"FAILED {result.label}: {result.failure}")
    return 1 if failed or not all(finished) else 0


if __name__ == "__main__":
    sys.exit(main())
