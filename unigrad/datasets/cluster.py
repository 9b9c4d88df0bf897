"""Joining the user's Ray cluster, or starting a private one. All private Ray APIs that unigrad uses are here."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants


@contextmanager
def connected(cpus: int) -> Iterator[None]:
    """What the user has started is left running."""
    if ray.is_initialized():
        yield
    elif (address := os.environ.get("RAY_ADDRESS")) and address != "local":
        with _session():
            ray.init(address)
            yield
    else:
        with private_cluster(num_cpus=cpus):
            yield


@contextmanager
def private_cluster(**resources: Any) -> Iterator[None]:
    """A Ray that listens on loopback and contacts nothing else. `ray.init` has no option for either.

    It swaps a loopback address for the machine's outer one unless clusters are switched off, which it reads at import.
    Without a dashboard it still starts the dashboard's server, which asks the clouds' metadata addresses
    where it runs, even with usage reporting off. Nothing here needs that server.
    """
    environment = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with _session():
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(node.Node, "start_api_server"),
        ):
            ray.init("local", include_dashboard=False, logging_level="warning", **resources)
        yield


@contextmanager
def _session() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it for good.
    try:
        yield
    finally:
        ray.shutdown()
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
