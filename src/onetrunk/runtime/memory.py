"""How much memory there is, and the sizes into which work is split."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from onetrunk.runtime.config import MemoryConfig

_FROZEN_SHARE = 0.25  # of free memory
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


@dataclass(frozen=True)
class Plan:
    sampling_tokens: int
    micro_batch_tokens: int
    head_tokens: int
    cache_frozen: bool = True


# A CPU gains nothing from larger pieces. A GPU needs them to stay busy.
_CPU_PLAN = Plan(sampling_tokens=8192, micro_batch_tokens=1152, head_tokens=256)
_GPU_PLAN = Plan(sampling_tokens=32768, micro_batch_tokens=4096, head_tokens=1024)


def make_plan(config: MemoryConfig, device: torch.device, frozen_bytes: int = 0) -> Plan:
    """`frozen_bytes` is what keeping the frozen work of one step would take."""
    default = _CPU_PLAN if device.type == "cpu" else _GPU_PLAN
    default = replace(default, cache_frozen=frozen_bytes <= _FROZEN_SHARE * _free_bytes(device))
    return replace(default, **{key: value for key, value in config if value != "auto"})


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def keep_freed_memory(device: torch.device) -> None:
    """Makes glibc reuse large blocks, as CUDA's allocator does, unless the user has tuned it.

    By default each large tensor is mapped afresh, and its page faults cost a fifth of a step.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**31 - 1)


def peak_bytes(device: torch.device) -> int:
    """The most that the device has held so far; on a CPU, the process."""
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
