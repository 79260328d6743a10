"""Start a private Ray, or join a running one, without contacting anything else."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import DEFAULT, patch
from urllib.parse import urlsplit

from patchwash.errors import PatchwashError, check_extra

LOCAL = "local"

_ENVIRONMENT = {
    # Despite the name, this also stops Linux from finding its own address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working folder
}
_SECONDS_TO_ANSWER = 5
_STORE_BYTES = 256 << 20  # only names and reports pass through it


def check_address(address: str) -> None:
    """Refuse at once what Ray would retry for minutes."""
    check_extra("ray", "--ray")
    if address == LOCAL:
        return
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.netloc != address:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_ANSWER).close()
    except ValueError:
        raise PatchwashError(f"--ray takes local or a head's HOST:PORT, not {address!r}") from None
    except OSError as error:
        raise PatchwashError(f"no Ray answers at {address}: {error.strerror or error}") from error


@contextmanager
def connected(address: str, local_workers: int) -> Iterator[None]:
    """Ray is ready inside the block. One that was ready before is used as it is."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    environment = dict(_ENVIRONMENT)
    if address == LOCAL:  # without a token, any user of this machine could run code in it
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        import ray

        # Ray reads the variable when it is imported, which may have been earlier.
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Whatever it is told, Ray reports a dead worker on standard output, among our results.
        stack.enter_context(patch("ray._private.worker.print_to_stdstream"))
        options = _private(stack, local_workers) if address == LOCAL else {}
        stack.callback(ray.shutdown)
        on_kill = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False, **options)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise PatchwashError(f"cannot use Ray at {address}: {cause}") from error
        finally:
            signal.signal(signal.SIGTERM, on_kill)
        yield


def _private(stack: ExitStack, workers: int) -> dict[str, Any]:
    # Even with the dashboard and usage reports off, Ray's API server asks three clouds' metadata
    # addresses where it runs, and no setting stops that. So it never starts, nor do the monitors.
    unused = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), DEFAULT)
    stack.enter_context(patch.multiple("ray._private.node.Node", **unused))
    short = "/tmp" if os.name == "posix" else None  # a socket's path has about 100 bytes
    folder = tempfile.TemporaryDirectory(prefix="patchwash-", dir=short, ignore_cleanup_errors=True)
    return {
        "num_cpus": workers,
        "resources": {"TPU": 0},  # a TPU would be looked up at Google's metadata address
        "include_dashboard": False,
        "object_store_memory": _STORE_BYTES,
        "_temp_dir": stack.enter_context(folder),
    }
