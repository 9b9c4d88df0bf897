"""Joining the user's Ray cluster, or starting a private one. All private Ray APIs that unigrad uses are here."""

import os
import signal
import threading
from typing import Any

import ray
from ray._private import node, ray_constants

from unigrad import cleanup
from unigrad.datasets.undo import later_in_this_process


def connect(cpus: int) -> None:
    """Until the block ends. What the user has started is left running."""
    if ray.is_initialized():
        return
    if (address := os.environ.get("RAY_ADDRESS")) and address != "local":
        _shut_down_later()
        ray.init(address)
    else:
        start_private_cluster(num_cpus=cpus)


def start_private_cluster(**resources: Any) -> None:
    """A Ray that listens on loopback and contacts nothing else. `ray.init` has no option for either.

    It swaps a loopback address for the machine's outer one unless clusters are switched off, which it reads at import.
    Without a dashboard it still starts the dashboard's server, which asks the clouds' metadata addresses
    where it runs, even with usage reporting off. Nothing here needs that server.
    """
    _shut_down_later()
    with cleanup.Block():
        for name in (ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, "RAY_USAGE_STATS_ENABLED"):
            cleanup.later(_set_variable, name, os.environ.get(name))
            _set_variable(name, "0")
        cleanup.patch(ray_constants, "ENABLE_RAY_CLUSTER", False)
        cleanup.patch(node.Node, "start_api_server", lambda *args, **kwargs: None)
        ray.init("local", include_dashboard=False, logging_level="warning", **resources)


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _shut_down_later() -> None:
    handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it for good.
    if handler is not None and threading.current_thread() is threading.main_thread():
        later_in_this_process(signal.signal, signal.SIGTERM, handler)
    later_in_this_process(ray.shutdown)
