"""Finding the other processes that a launcher has started."""

import atexit
import logging
import os
import time
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.engine.ranks.environment import ALONE, Placement, export_placement, read_placement
from onetrunk.engine.ranks.gpus import check_claims, post_claim, select_device
from onetrunk.engine.ranks.watchdog import Watch
from onetrunk.engine.ranks.world import world

_NEVER = timedelta(days=7)  # the watch tells a stall from a slow reward, which no collective can


def find_placement() -> Placement | None:
    """Asks the launcher's variables, and a group that the user's script has made."""
    placement = read_placement()
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return placement
    rank, count = dist.get_rank(), dist.get_world_size()
    if placement is None:
        local_rank = int(os.environ.get("LOCAL_RANK", rank))
        return Placement("the launcher", rank, count, local_rank, count)
    return replace(placement, rank=rank, count=count)


def launched_count() -> int | None:
    """The number of processes that a launcher has started, if one has."""
    return placement.count if (placement := find_placement()) else None


def join(timeout: float, own_store: dist.Store | None = None) -> None:
    """Once in the life of a process. A group that the user's script has made is used as it is."""
    if world.watch is not None:
        world.watch.timeout = timeout
        return
    if (placement := find_placement()) is None or placement.count == 1:
        return
    rank, count = placement.rank, placement.count
    export_placement(placement)
    device = select_device(placement.local_rank)
    store = own_store or _connect_store(placement, timeout)
    post_claim(store, rank, device)
    watch = Watch(store, world.pulse, rank, count, timeout, speaks=own_store is None)
    if absent := watch.absent():
        raise TrainingError(f"Process {absent[0]} of {count} never started. Read its own log.")
    world.gpus_in_use = check_claims(store, rank, count)
    watch.start()
    owns_group = not dist.is_initialized()
    atexit.register(_leave, watch, owns_group)
    with watch.on(), world.pulse.working():  # a wrong network interface shows as a stall
        if owns_group:
            _start_group(dist.PrefixStore("group", store), rank, count, device)
        world.control = dist.new_group(backend="gloo", timeout=_NEVER)
        dist.all_reduce(present := torch.ones(1, device=device))
        if present.item() != count:
            raise TrainingError(f"{present.item():.0f} processes answer, not {count}.")
    world.rank, world.count, world.device, world.watch = rank, count, device, watch
    world.on_this_machine = placement.local_count
    if "OMP_NUM_THREADS" not in os.environ:  # torchrun sets it, but srun and mpirun do not
        share = max((os.cpu_count() or 1) // placement.local_count, 1)
        torch.set_num_threads(min(torch.get_num_threads(), share))
    if not world.is_first:
        _keep_quiet()


def require_group(device: torch.device) -> None:
    """An engine needs one even for a process that is alone."""
    if not dist.is_initialized():
        _start_group(dist.HashStore(), 0, 1, device)
    world.device = device
    # DeepSpeed takes LOCAL_RANK for the index of the GPU, and fails if Open MPI's differs.
    if device.type == "cuda" or "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(device.index or 0)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = os.environ["LOCAL_RANK"]


def _connect_store(placement: Placement, timeout: float) -> dist.Store:
    rank, count = placement.rank, placement.count
    waiting = timedelta(seconds=max(timeout, 120))
    try:
        store, *_ = next(dist.rendezvous("env://", rank, count, timeout=waiting))
    except dist.DistError as error:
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


def _start_group(store: dist.Store, rank: int, count: int, device: torch.device) -> None:
    is_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=count,
        timeout=_NEVER,
        device_id=device if is_gpu else None,
    )


def _leave(watch: Watch, owns_group: bool) -> None:
    watch.close()
    if owns_group and dist.is_initialized() and not watch.has_failed:  # it could wait for good
        dist.destroy_process_group()
    time.sleep(0.1)  # Gloo's threads abort if they let go of a tensor while Python shuts down


def _keep_quiet() -> None:
    from transformers.utils import logging as transformers_logging

    logging.getLogger("onetrunk").setLevel(logging.ERROR)
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
