"""Joining a Ray cluster, or starting one that talks to loopback alone."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from unittest import mock

import ray
from ray import serve

from runtime.errors import BackendError

_LOCAL_ENVIRONMENT = {
    # Despite its name it holds everywhere. Ray then listens on loopback, and does not look for its own address by
    # opening a socket towards a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_OBJECT_STORE_BYTES = 256 << 20  # only bodies pass through it


@contextmanager
def cluster() -> Iterator[None]:
    """The one that `RAY_ADDRESS` names, or else one on this machine that ends with the block."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    try:
        # The first of the settings above, for this process, which has read its environment already.
        with mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
            if address == "local":
                _start_local()
            else:
                _join(address)
        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        # Requests come through our own socket, so Serve needs to open none.
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        yield
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    try:
        ray.init(address, logging_level=logging.WARNING, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BackendError(f"cannot join the Ray cluster that RAY_ADDRESS names, {address}: {error}") from error


def _start_local() -> None:
    os.environ.update(_LOCAL_ENVIRONMENT)
    # With the dashboard and usage reports off, Ray still starts their process, which asks three clouds' metadata
    # services where it is. No setting prevents that, so pyproject.toml allows only versions whose source was read.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            include_dashboard=False,
            resources={"TPU": 0},  # it would ask a metadata service about those that it finds
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.WARNING,
            log_to_driver=False,
        )


def keep_replica_on_loopback() -> None:
    """Call it in a replica's constructor. Serve then opens a port for it, by default on every interface."""
    if ray.util.get_node_ip_address() == "127.0.0.1":
        replica = import_module("ray.serve._private.replica")
        add_port = replica.add_port_to_grpc_server
        mock.patch.object(replica, "add_port_to_grpc_server", lambda server, _: add_port(server, "127.0.0.1:0")).start()
