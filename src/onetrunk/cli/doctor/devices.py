"""What torch makes of this machine. It runs in a child process."""

from pathlib import Path
from typing import Any

import psutil
import torch

from onetrunk.core.ops.precision import Numerics
from onetrunk.engine.memory.hardware import default_device, free_host_bytes


def describe(_name: str, _folder: Path) -> dict[str, Any]:
    device = default_device()
    gpus = 0 if device.type == "cpu" else torch.cuda.device_count()
    return {
        "torch": torch.__version__,
        "cuda": torch.version.cuda or torch.version.hip,
        "cores": psutil.cpu_count(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "memory": (free_host_bytes(), psutil.virtual_memory().total),
        "gpus": [_describe_gpu(index) for index in range(gpus)],
        "default": f"{device}, in {Numerics.of(device, 'auto', None)}",
    }


def _describe_gpu(index: int) -> dict[str, Any]:
    return {
        "name": torch.cuda.get_device_name(index),
        "capability": ".".join(map(str, torch.cuda.get_device_capability(index))),
        "memory": torch.cuda.mem_get_info(index),
    }
