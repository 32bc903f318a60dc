"""Joining the other processes that a launcher has started, each on a GPU of its own."""

import atexit
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import DistError, Store
from transformers.utils import logging as transformers_logging

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.engine.ranks.environment import ALONE, Placement, export_placement, read_placement
from onetrunk.engine.ranks.watchdog import Watchdog
from onetrunk.engine.ranks.world import world

_NEVER = timedelta(days=7)  # the watchdog tells a stall from a slow reward; no collective can
_READING_TIME = timedelta(seconds=10)


def find_placement() -> Placement | None:
    """Finds this process's rank from its launcher, or from a group that the script has made."""
    placement = read_placement()
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return placement
    rank, count = dist.get_rank(), dist.get_world_size()
    if placement is None:
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return Placement("the launcher", rank, count, local_rank, count)
    return replace(placement, rank=rank, count=count)


def launched_count() -> int | None:
    """Returns the number of processes that a launcher has started, if one has."""
    return placement.count if (placement := find_placement()) else None


def join(timeout: float, own_store: Store | None = None) -> None:
    """Joins the other processes, once. A group that the user's script has made is kept."""
    if world.watchdog is not None:
        world.watchdog.timeout = timeout
        return
    if (placement := find_placement()) is None or placement.count == 1:
        return
    rank, count = placement.rank, placement.count
    export_placement(placement)
    device = select_device(placement.local_rank)
    store = own_store or _connect_store(placement, timeout)
    post_claim(store, rank, device)
    watchdog = Watchdog(store, world.pulse, rank, count, timeout, prints=own_store is None)
    if absent := watchdog.wait_for_others():
        raise TrainingError(f"Process {absent[0]} of {count} never started. Read its own log.")
    world.gpus_in_use = check_claims(store, rank, count)
    watchdog.start()
    owns_group = not dist.is_initialized()
    atexit.register(_leave, watchdog, owns_group)
    with watchdog.on(), world.pulse.working():  # a wrong network interface shows as a stall
        if owns_group:
            _start_group(dist.PrefixStore("group", store), rank, count, device)
        world.control = dist.new_group(backend="gloo", timeout=_NEVER)
        dist.all_reduce(present := torch.ones(1, device=device))
        if present.item() != count:
            raise TrainingError(f"{present.item():.0f} processes answer, not {count}.")
    world.rank, world.count, world.device, world.watchdog = rank, count, device, watchdog
    world.on_this_machine = placement.local_count
    if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it, but srun and mpirun do not
        share = max((os.cpu_count() or 1) // placement.local_count, 1)
        torch.set_num_threads(min(torch.get_num_threads(), share))
    if not world.is_first:
        logging.getLogger("onetrunk").setLevel(logging.ERROR)
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()


def require_group(device: torch.device) -> None:
    """Makes sure of a process group, which an engine needs even in a process that is alone."""
    if not dist.is_initialized():
        _start_group(dist.HashStore(), 0, 1, device)
    world.device = device
    # DeepSpeed takes LOCAL_RANK for the index of the GPU, and fails if Open MPI's differs.
    if device.type == "cuda" or "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(device.index or 0)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]


@contextmanager
def ending_lone_group() -> Iterator[None]:
    """Undo what `require_group` does within the block, in a process that is alone."""
    had_group, device = dist.is_initialized(), world.device
    names = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    variables = {name: os.environ[name] for name in names if name in os.environ}
    try:
        yield
    finally:
        if world.is_alone:
            world.device = device
            os.environ.pop("LOCAL_RANK", None)
            os.environ.update(variables)
            if not had_group and dist.is_initialized():
                dist.destroy_process_group()
                if deepspeed := sys.modules.get("deepspeed"):  # it would use the dead group again
                    deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None


class Claim(NamedTuple):
    """The GPU that a process takes. It goes by UUID, since each may know its own as `cuda:0`."""

    host: str
    gpu: str | None
    visible: list[str]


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


def _connect_store(placement: Placement, timeout: float) -> Store:
    rank, count = placement.rank, placement.count
    waiting = timedelta(seconds=max(timeout, 120))
    try:
        store, *_ = next(dist.rendezvous("env://", rank, count, timeout=waiting))
    except DistError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        if "EADDRINUSE" in str(error):
            raise UsageError(
                f"The processes cannot meet at {address}, since that port is in use. Set "
                "MASTER_PORT to a free one."
            ) from error
        reason = str(error).partition("\n")[0].rstrip(".")
        raise TrainingError(
            f"Process {rank} of {count} did not meet the others at {address}: {reason}. Read "
            "their logs, and check that MASTER_ADDR names the first one's host. For a process "
            f"that runs alone, set {ALONE}."
        ) from error
    # torchrun keeps its store when it restarts the processes, and two jobs may get one port.
    names = ["SLURM_JOB_ID", "SLURM_STEP_ID"] if placement.launcher == "srun" else []
    attempt = [os.environ.get(name, "0") for name in (*names, "TORCHELASTIC_RESTART_COUNT")]
    return dist.PrefixStore("/".join(["onetrunk", *attempt]), store)


def _start_group(store: Store, rank: int, count: int, device: torch.device) -> None:
    is_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=_NEVER,
        device_id=device if is_gpu else None,
    )


def _leave(watchdog: Watchdog, owns_group: bool) -> None:
    watchdog.close()
    if owns_group and dist.is_initialized() and not watchdog.has_failed:  # it could wait for good
        dist.destroy_process_group()
    time.sleep(0.1)  # Gloo's threads abort if they let go of a tensor while Python shuts down
