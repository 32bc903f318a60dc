"""`onetrunk serve-reward`. The flags and the port are checked before the slow imports."""

import errno
import logging
import os
import socket
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from onetrunk.cli.arguments import Switch
from onetrunk.core.errors import UsageError
from onetrunk.core.versions import require_extra

logger = logging.getLogger(__name__)

_LEAST_REQUEST_BYTES = 100


def serve_reward(
    model: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    token: str | None = None,
    max_request_size: str = "16MiB",
    label: str | None = None,
    template: str | None = None,
    subtract_reference: Switch = False,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    quantization: Literal["nf4", "int8"] | None = None,
    trust_remote_code: Switch = False,
    memory_limit: str = "auto",
    batch_tokens: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
) -> None:
    """Serve a reward model over HTTP, for `url` rewards.

    Parameters
    ----------
    model
        A reward model's run folder, or the folder or hub id of a sequence classifier.
    host
        The address to listen on. By default only this machine can connect.
    port
        The port to listen on; 0 takes any free one.
    token
        A secret that clients must send; by default that in `ONETRUNK_REWARD_TOKEN`, if any.
    max_request_size
        The largest body of a request.
    label
        The name or index of the class whose probability is the score.
    template
        The text to read, such as `{prompt} {completion}`.
    subtract_reference
        Subtract the score of each row's first reference.
    device
        `cpu`, `cuda` or a GPU such as `cuda:1`; by default a GPU, if there is one.
    precision
        Of the model's weights and products.
    quantization
        Store the weights in 4 or 8 bits.
    trust_remote_code
        Let the model's own code run.
    memory_limit
        The most to use of the device's memory, such as `6GiB`.
    batch_tokens
        The most tokens in one pass of the model; by default chosen to fit.
    """
    from onetrunk.core.addresses import is_loopback
    from onetrunk.scoring.rewards.protocol import TOKEN_VARIABLE, check_token

    reward = {
        "model": model,
        "label": label,
        "template": template,
        "subtract_reference": subtract_reference,
        "device": device,
        "precision": precision,
        "quantization": quantization,
        "trust_remote_code": trust_remote_code,
    }
    memory = {"limit": memory_limit, "micro_batch_tokens": batch_tokens or "auto"}
    require_extra("serve-reward", "server")
    limit = _parse_request_size(max_request_size)
    if token is not None:
        token = check_token("--token", token)
    elif inherited := os.environ.get(TOKEN_VARIABLE):
        token = check_token(TOKEN_VARIABLE, inherited)
    with listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if token is None and not is_loopback(address):
            logger.warning(
                f"Anyone who can reach {host} can use this server. Set {TOKEN_VARIABLE} or --token."
            )
        from onetrunk.cli.served_model import ServedModel
        from onetrunk.scoring.server.app import server_for

        served = ServedModel(reward, memory)
        server = server_for(served, served.columns, token, limit, served.optional_columns)
        shown = f"[{address}]" if ":" in address else address
        print(f"Serving {model} at http://{shown}:{port}", flush=True)
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    """Bind the port and hold it. Early clients wait in its backlog while the model loads."""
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


def _parse_request_size(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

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
