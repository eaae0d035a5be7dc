"""Connects to Ray: an instance that the user started, the cluster at `runtime.address`, or a private one on loopback.

A plain `ray.init()` listens on every interface, joins any cluster that it finds, and probes cloud metadata addresses.
"""

import logging
import os
import secrets
import shlex
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from noisyrl.errors import RunError, UsageError
from noisyrl.framework.processes.exit_command import register_exit_command
from noisyrl.framework.processes.ray_internals import patch_ray_startup

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 512 * 2**20  # Ray's default is 30% of memory
_MAX_TEMP_PATH_LENGTH = 28  # Ray creates Unix sockets in its temporary directory, and their path length is limited
_CONNECT_TIMEOUT_SECONDS = 10

# Ray reads these on import, and its processes inherit them.
_COMMON_ENVIRON = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_ENABLE_AUTO_CONNECT": "0"}
_PRIVATE_ENVIRON = _COMMON_ENVIRON | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds every server to loopback
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}

_is_imported_privately = False


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


@contextmanager
def connect_to_ray(address: str | None, cpu_count: int, option_name: str = "runtime.address") -> Iterator[ModuleType]:
    """Yields the `ray` module. An instance that the user's program started is reused and left running.

    `option_name` names `address` in messages.
    """
    if is_connected():
        if address is not None:
            log.warning("Ignoring %s, because this program has already started Ray.", option_name)
        yield sys.modules["ray"]
        return
    with _start_private_cluster(cpu_count) if address is None else _join_cluster(address, option_name) as ray:
        yield ray


@contextmanager
def _start_private_cluster(cpu_count: int) -> Iterator[ModuleType]:
    global _is_imported_privately
    if "ray" in sys.modules and not _is_imported_privately:
        raise UsageError(
            "runtime.workers: this program imported ray before noisyrl could restrict it to loopback. "
            "Import ray after the first noisyrl.train call, or start Ray yourself before it."
        )
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH_LENGTH else "/tmp"
    with (
        _override_environ(_PRIVATE_ENVIRON),
        tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as temp_directory,
        ExitStack() as after_shutdown,
    ):
        import ray

        _is_imported_privately = True
        options = {"num_cpus": cpu_count, "num_gpus": 0, "resources": {"TPU": 0}, "_temp_dir": temp_directory}
        try:
            with patch_ray_startup() as process_group_ids:
                _init_ray(ray, "local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **options)
            if process_group_ids:  # Linux kills these processes with the driver, but not the agents that they start
                targets = " ".join(f"-{group_id}" for group_id in process_group_ids)
                command = f"kill -KILL {targets}; rm -rf {shlex.quote(temp_directory)}"
                after_shutdown.enter_context(register_exit_command(command))
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _join_cluster(address: str, option_name: str) -> Iterator[ModuleType]:
    """If the cluster requires a token, Ray reads it from the user's environment variables."""
    _check_address(address, option_name)
    if _is_imported_privately:
        raise UsageError(f"{option_name}: this process has already used a private Ray. Join from a new process.")
    with _override_environ(_COMMON_ENVIRON):
        import ray

        try:
            try:
                _init_ray(ray, address)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise RunError(f"{option_name}: cannot join the Ray cluster at {address}: {error}") from None
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def _override_environ(variables: dict[str, str]) -> Iterator[None]:
    """Restores all of `os.environ` on exit, because Ray sets further variables."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(original)


def _check_address(address: str, option_name: str) -> None:
    """Fails fast on an unreachable address, which Ray would retry for minutes."""
    try:
        url = urlsplit(f"//{address}")
        if not (url.hostname and url.port) or url.path:
            raise ValueError
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except ValueError:
        raise UsageError(f"{option_name} must be the host:port of a cluster's head node, not '{address}'.") from None
    except OSError as error:
        raise UsageError(f"{option_name}: cannot connect to {address} ({error.strerror or error}).") from None


def _init_ray(ray: ModuleType, address: str, **options: Any) -> None:
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    ray.init(address=address, logging_level=logging.ERROR, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, sigterm_handler)  # ray.init replaces it
