"""Starting a server. What can be checked at once comes before the slow imports and the weights."""

import errno
import logging
import os
import socket
from collections.abc import Mapping
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from onetrunk.core.errors import UsageError
from onetrunk.core.versions import require_extra
from onetrunk.scoring.rewards.protocol import TOKEN_VARIABLE, check_token, is_loopback

logger = logging.getLogger(__name__)

_LEAST_REQUEST_BYTES = 100


def serve(
    reward: Mapping[str, Any],
    memory: Mapping[str, Any],
    host: str,
    port: int,
    token: str | None,
    max_request_size: str,
) -> None:
    """`reward` and `memory` have the keys of a classifier reward and of the `memory` section."""
    require_extra("serve-reward", "server")
    limit, token = _request_bytes(max_request_size), _token(token)
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not is_loopback(address):
            logger.warning(
                f"Anyone who can reach {host} can use this server. Set {TOKEN_VARIABLE} or --token."
            )
        from onetrunk.cli.server.model import ServedModel
        from onetrunk.scoring.server.app import server_for

        model = ServedModel(reward, memory)
        server = server_for(model, model.columns, token, limit)
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving {reward['model']} at http://{shown}:{port}", flush=True)
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    """The port is held from here on, and early clients wait in its backlog."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
        # asyncio sets this only on its own sockets. Without it, an answer waits for a delayed ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number in (errno.EADDRINUSE, errno.EACCES):
            state = "in use" if number == errno.EADDRINUSE else "reserved"
            raise UsageError(
                f"--port: {port} is {state} on {host}. Choose another, or 0 for any free one."
            ) from error
        raise UsageError(
            f"--host: cannot listen on {host!r}: {error}. Name an address of this machine."
        ) from error


def _token(given: str | None) -> str | None:
    if given is not None:
        return check_token("--token", given)
    inherited = os.environ.get(TOKEN_VARIABLE)
    return check_token(TOKEN_VARIABLE, inherited) if inherited else None


def _request_bytes(size: str) -> int:
    try:
        count = int(TypeAdapter(ByteSize).validate_python(size))
    except (ValidationError, OverflowError):
        count = 0
    if count < _LEAST_REQUEST_BYTES:
        raise UsageError(
            f"--max-request-size: should be a size such as 16MiB, of at least "
            f"{_LEAST_REQUEST_BYTES} bytes, but is {size!r}."
        )
    return count
