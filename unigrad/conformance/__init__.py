"""The conformance suite: cases written once, run on every backend against independent answers."""

from .runner import Result, checks, load_kit, run, run_check

__all__ = ["Result", "checks", "load_kit", "run", "run_check"]
