"""Giving each process a GPU of its own, whichever GPUs its launcher shows it."""

import json
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
from torch.distributed import DistError, Store

from onetrunk.core.errors import UsageError

_READING_TIME = timedelta(seconds=10)


class Claim(NamedTuple):
    """GPUs go by UUID, since every process may know its own as `cuda:0`."""

    host: str
    gpu: str | None
    visible: list[str]


def require_gpus(count: int) -> None:
    if 0 < (present := torch.cuda.device_count()) < count:
        raise UsageError(
            f"distributed.processes: each process needs a GPU of its own, and this machine has "
            f"{present}, not {count}."
        )


def select_device(local_rank: int) -> torch.device:
    """Makes a GPU the current one. With fewer than processes, each may be seeing different ones."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index := local_rank % torch.cuda.device_count())
    return torch.device("cuda", index)


def post_claim(store: Store, rank: int, device: torch.device) -> None:
    """Tells the other processes which GPU this one takes."""
    indices = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in indices]
    claim = Claim(socket.gethostname(), visible[device.index] if visible else None, visible)
    store.set(f"claim/{rank}", json.dumps(claim))


def check_claims(store: Store, rank: int, count: int) -> frozenset[int]:
    """Refuses shared or missing GPUs. Returns those in use, as the first process numbers them."""
    stored = store.multi_get([f"claim/{other}" for other in range(count)])
    claims = [Claim(*json.loads(claim)) for claim in stored]
    if conflict := _find_conflict(claims):
        with suppress(DistError):  # the store may end with the first process, so it waits for all
            store.set(f"refused/{rank}", "")
            store.wait([f"refused/{other}" for other in range(count)], _READING_TIME)
        raise UsageError(
            f"{conflict} Each process needs a GPU of its own. Start as many on a node as it has "
            "GPUs: torchrun --nproc-per-node gpu, or srun --ntasks-per-node N --gpus-per-node N. "
            "To train on CPUs, set CUDA_VISIBLE_DEVICES=''."
        )
    taken = {claim.gpu for claim in claims}
    return frozenset(index for index, gpu in enumerate(claims[0].visible) if gpu in taken)


def _find_conflict(claims: Sequence[Claim]) -> str | None:
    gpus = [claim.gpu for claim in claims]
    if not any(gpus):
        return None
    for rank, (host, gpu, visible) in enumerate(claims):
        if gpu is None:
            return f"Process {rank} sees no GPU on {host}, and others do."
        if (owner := gpus.index(gpu)) != rank:
            return (
                f"Processes {owner} and {rank} would share one GPU on {host}, where process "
                f"{rank} sees {len(visible)}."
            )
    return None
