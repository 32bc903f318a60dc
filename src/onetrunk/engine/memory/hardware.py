"""The device, how much memory there is, and how much is in use."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from onetrunk.core.errors import UsageError
from onetrunk.engine import ranks
from onetrunk.engine.config import MemoryConfig
from onetrunk.engine.memory.allocator import trim

# The limit, the use, and the line of memory.stat for file pages that the kernel can drop.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


@dataclass(frozen=True)
class Hardware:
    """One process's memory limits and use, in bytes. On a CPU, the device is the host."""

    device: torch.device
    limit: int
    in_use: int  # before the job loads anything
    host_limit: int | None = None
    host_in_use: int = 0
    processes: int = 1
    is_rationed: bool = False  # the device has more free than the limit

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def neighbours(self) -> int:
        """The number of processes on this machine. A plan without a run counts them all."""
        return self.processes if ranks.world.is_alone else ranks.world.on_this_machine

    def has(self, device: torch.device) -> bool:
        """Return whether any rank trains on this device, by its index as rank 0 sees it."""
        index = device.index or 0
        if ranks.world.is_alone or self.is_cpu:
            is_others = self.processes > 1 and index < self.neighbours
        else:
            is_others = index in ranks.world.gpus_in_use
        return device == self.device or (device.type == self.device.type and is_others)

    def least_of_all(self) -> "Hardware":
        """Take the tightest limits of all ranks, so that each comes to the same plan."""
        every = ranks.all_gather(self)
        return replace(
            self,
            limit=min(each.limit for each in every),
            in_use=max(each.in_use for each in every),
            host_limit=min((each.host_limit for each in every if each.host_limit), default=None),
            host_in_use=max(each.host_in_use for each in every),
        )


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or DeepSpeed warns of it on standard output
    return torch.device("cpu")


def device_named(name: str | None, default: torch.device) -> torch.device:
    """Resolve a device's name. `cuda` alone is the job's own GPU."""
    if name is None or name == default.type:
        return default
    return torch.device("cuda:0" if name == "cuda" else name)


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def hardware_for(
    config: MemoryConfig, device: torch.device, processes: int = 1, imagined: bool = False
) -> Hardware:
    """Measure the memory. Unless the hardware is `imagined`, limits are capped at what is free."""

    def allowed(given: int | str, free: int) -> int:
        return free if isinstance(given, str) else given if imagined else min(given, free)

    trim()
    resident = psutil.Process().memory_info().rss
    host = resident + free_host_bytes() // (processes if imagined else ranks.world.on_this_machine)
    host_limit = None if config.host_limit == "auto" else allowed(config.host_limit, host)
    if device.type == "cpu":
        limit = allowed(config.limit, host_limit or host)
        return Hardware(device, min(limit, host_limit or limit), resident, processes=processes)
    if is_present(device):
        release_unused(device)  # an earlier run of this process may be waiting for the collector
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        limit, in_use = allowed(config.limit, free), torch.cuda.memory_allocated(device)
        return Hardware(
            device, limit, in_use, host_limit or host, resident, processes, limit < free
        )
    if config.limit == "auto":
        raise UsageError(
            f"memory.limit: there is no {device} device here to ask. Say how much memory it has, "
            "as in --memory.limit 80GiB."
        )
    return Hardware(device, config.limit, 0, host_limit, resident, processes)


def free_host_bytes(root: Path = Path("/")) -> int:
    """Return the free host memory, within the limits of every enclosing container."""
    return max(min([psutil.virtual_memory().available, *_cgroup_room(root)]), 0)


def _cgroup_room(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        limit_file, use_file, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(group.lstrip("/"))
        for folder in (mount / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not visible from here, or the limit is "max"
                limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
                lines = (folder / "memory.stat").read_text().splitlines()
                yield limit - use + int(dict(map(str.split, lines)).get(droppable, 0))


def release_unused(device: torch.device) -> None:
    gc.collect()
    trim()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(device: torch.device) -> int:
    """Return the device's peak memory so far; on a CPU, the process's."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":
        # Not getrusage, whose figure a process inherits from its parent.
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])
    elif sys.platform == "win32":  # noqa: RET505 (the type checker follows only this form)
        return psutil.Process().memory_info().peak_wset
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
