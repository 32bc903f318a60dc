"""Finding the other processes that a launcher has started."""

import atexit
import logging
import os
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from onetrunk.errors import TrainingError, UsageError
from onetrunk.ranks.place import world
from onetrunk.ranks.watch import Watch

_NEVER = timedelta(days=7)  # the watch tells a stall from a slow reward, which no collective can


def launched_count() -> int | None:
    """The number of processes that a launcher has started, if one has."""
    if dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def join(timeout: float, own_store: dist.Store | None = None) -> None:
    """Once in the life of a process. A group that the user's script has made is used as it is."""
    if world.watch is not None:
        world.watch.timeout = timeout
        return
    if (count := launched_count() or 1) == 1:
        return
    rank = dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"])
    device = _own_device(int(os.environ.get("LOCAL_RANK", rank)))
    store = own_store or _launchers_store(rank, count, timeout)
    watch = Watch(store, world.pulse, rank, count, timeout, speaks=own_store is None)
    if absent := watch.absent():
        raise TrainingError(f"Process {absent[0]} of {count} never started. Read its own log.")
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
    local = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")  # DeepSpeed's name
    world.on_this_machine = int(local or count)
    if not world.is_first:
        _keep_quiet()


def require_group(device: torch.device) -> None:
    """An engine needs one even for a process that is alone."""
    if not dist.is_initialized():
        os.environ.setdefault("LOCAL_RANK", str(device.index or 0))  # DeepSpeed reads it
        _start_group(dist.HashStore(), 0, 1, device)
    world.device = device


def require_gpus(count: int) -> None:
    if 0 < (present := torch.cuda.device_count()) < count:
        raise UsageError(
            f"distributed.processes: each process needs a GPU of its own, and this machine has "
            f"{present}, not {count}."
        )


def _own_device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    require_gpus(local_rank + 1)
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _launchers_store(rank: int, count: int, timeout: float) -> dist.Store:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise UsageError(
            f"This is process {rank} of {count}, but MASTER_ADDR and MASTER_PORT do not say where "
            "the others are. Start it with torchrun, accelerate or deepspeed."
        )
    waiting = timedelta(seconds=max(timeout, 120))
    store, *_ = next(dist.rendezvous("env://", rank, count, timeout=waiting))
    # torchrun keeps its store when it restarts the processes.
    return dist.PrefixStore(f"onetrunk/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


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
