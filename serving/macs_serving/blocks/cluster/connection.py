"""Starts a private Ray cluster on this machine, or joins one that is running."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import node, ray_constants

from macs_core.errors import explained, require
from macs_core.threads import gpu_count, usable_cores

CONNECT_SECONDS = 10.0
_TOKEN = secrets.token_hex(32)
"""One for the process, because Ray reads it only once."""


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A program that is already connected to Ray keeps its connection, and says "auto"."""
    # Ray prints its notices, and stdout is for the result.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        with explained(f"Cannot use the Ray cluster {address}"):
            if ray.is_initialized():
                require(address == "auto", 'Ray is already connected here: pass cluster="auto".')
            elif address == "local":
                _start_private(stack)
            else:
                _join(address, stack)
        yield


def _join(address: str, stack: ExitStack) -> None:
    if address != "auto":  # Ray itself would go on trying for many minutes.
        parts = urlsplit(address if "://" in address else f"//{address}")
        require(
            parts.hostname and parts.port,
            f"--cluster is {address!r}, but must be local, auto or HOST:PORT.",
        )
        socket.create_connection((parts.hostname, parts.port or 0), CONNECT_SECONDS).close()
    stack.callback(ray.shutdown)
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


def _start_private(stack: ExitStack) -> None:
    settings = {
        # Despite its name, this is what makes Ray listen on the loopback address alone.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Other users of this machine could otherwise run code as ours.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN,
        "RAY_worker_niceness": "0",
    }
    stack.enter_context(patch.dict(os.environ, settings))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even with no dashboard and no usage reports, that server queries cloud metadata addresses.
    stack.enter_context(patch.object(node.Node, "start_api_server"))
    folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    stack.callback(ray.shutdown)
    ray.init(
        "local",
        num_cpus=usable_cores(),
        num_gpus=gpu_count(),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _temp_dir=folder,
    )
