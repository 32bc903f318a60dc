"""The reward server's command."""

from typing import Annotated, Literal

from cyclopts import Parameter, validators

from onetrunk.cli.arguments import Switch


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
    from onetrunk.cli.server.start import serve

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
    serve(reward, memory, host, port, token, max_request_size)
