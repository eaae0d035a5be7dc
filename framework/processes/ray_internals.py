"""Every use of Ray's non-public API. Review this module when the version bound in setup.cfg changes."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from noisyrl.errors import RunError

_KEY_VALUE_TIMEOUT_SECONDS = 10


class ClusterLostError(RunError):
    """Ray's public calls would block on a lost cluster, and then exit the process without a checkpoint."""


@contextmanager
def patch_ray_startup() -> Iterator[list[int]]:
    """Wraps the `ray.init` of a private cluster. Yields a list that receives the ids of Ray's process groups."""
    from ray._private import services, worker
    from ray._private.node import Node

    process_group_ids: list[int] = []
    popen = services.ConsolePopen

    def start_in_new_session(*args: Any, **kwargs: Any) -> Any:
        """A signal to the driver's process group must not stop Ray before the run is saved."""
        process = popen(*args, **kwargs, start_new_session=True)
        process_group_ids.append(process.pid)
        return process

    patches = [
        (services, "ConsolePopen", start_in_new_session if sys.platform == "linux" else popen),
        # The API server starts even without the dashboard, and probes cloud metadata addresses.
        (Node, "start_api_server", lambda *_, **__: None),
        # The supervisor reports worker deaths itself, and more workers than cores is not an error.
        (worker, "listen_error_messages", lambda *_: None),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))  # raises if Ray has renamed the attribute
            setattr(owner, name, replacement)
        yield process_group_ids


def call_key_value_store(operation: str, key: str, *arguments: Any) -> Any:
    """`operation` is "get", "put", "exists" or "del"."""
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    method = getattr(internal_kv_get_gcs_client(), f"internal_kv_{operation}")
    try:
        return method(key.encode(), *arguments, namespace=b"noisyrl", timeout=_KEY_VALUE_TIMEOUT_SECONDS)
    except Exception as error:
        raise ClusterLostError(f"The Ray cluster is not responding: {error}") from None
