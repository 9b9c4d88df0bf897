"""Run one backend's cells in this process."""

import gc
import os
import signal
import time
import traceback
from dataclasses import replace

from . import groups, results, workload
from .cell import OURS, PEERS
from .measure import describe, measure
from .report import describe_machine, milliseconds

CELL_LIMIT = 600  # seconds; the alarm ends a process that hangs, and the next one goes on
TORCH_COMPILE_GROUPS = ("per_sample", "clipped", "gradients")


def chosen_cells(backend, options):
    """(group name, cell) for what the filters select."""
    for name, group in groups.load().items():
        if options.group and name not in options.group:
            continue
        for cell in group.cells(backend):
            filters = [(options.call, cell.call), (options.model, cell.model), (options.size, cell.size)]
            if options.device in cell.devices and all(not wanted or value in wanted for wanted, value in filters):
                yield name, cell


def work(backend, options):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # `keras.ops.grad` is a peer on each framework that Keras runs on.
    os.environ["KERAS_BACKEND"] = backend
    # Compiling is not timed, so a second run may as well skip it.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(options.folder.parent / "jax-cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ["JAX_PLATFORMS"] = "cpu" if options.device == "cpu" else "cuda,cpu"
    native = workload.native(backend)
    machine = describe_machine(native.use_gpu() if options.device == "gpu" else None)
    peak = native.peak_gpu_memory if options.device == "gpu" else getattr(native, "peak_memory", None)
    gc.freeze()
    done = {result.path(options.folder) for result in results.read(options.folder) if result.run == options.run}
    for group, cell in chosen_cells(backend, options):
        result = results.Result(group, backend, cell.call, cell.model, cell.size, options.run, machine)
        if result.path(options.folder) in done:
            continue
        replace(result, error="the process crashed or hung").save(options.folder)
        signal.alarm(CELL_LIMIT)
        start = time.perf_counter()
        thorough = options.thorough or (backend == "torch" and group in TORCH_COMPILE_GROUPS and not options.check)
        if backend == "torch":
            native.let_steps_compile(thorough)
        try:
            result.ways = measure(cell, native.wait, seconds=options.seconds, thorough=thorough, peak=peak)
        except Exception as error:
            result.error = describe(error)
            traceback.print_exc()
        result.save(options.folder)
        print(f"[{time.perf_counter() - start:4.1f} s] {_line(result)}", flush=True)
        for way in result.errors().values() if options.verbose else ():
            print(way["traceback"], flush=True)


def _line(result):
    parts = [f"FAILED {result.failure}"] if result.failure else []
    for role in (*OURS, *PEERS, "wrapper", "batch"):
        if name := result.fastest(role):
            parts.append(f"{role if role in OURS else name} {milliseconds(result.seconds(role))} ms")
    parts += [
        f"left out {name} ({way['error'][:70]})" for name, way in result.errors().items() if way["role"] not in OURS
    ]
    return f"{result.label}: {' | '.join(parts) or 'agree'}"
