"""`torch.cuda`, pinned memory and storages, as on a machine with one H100."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from fake_cuda import graphs
from fake_cuda.native import library

_MEMORY = 80 * 2**30
_PROPERTIES = SimpleNamespace(
    name="fake",
    uuid="fake-0",
    total_memory=_MEMORY,
    major=9,
    minor=0,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)
_ANSWERS = {
    "is_available": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_properties": _PROPERTIES,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "is_bf16_supported": True,
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_reserved": 0,
    "memory_allocated": 0,
    "max_memory_allocated": 1,
    "get_per_process_memory_fraction": 1.0,
    "_lazy_init": None,
    "set_device": None,
    "empty_cache": None,
    "synchronize": None,
    "set_per_process_memory_fraction": None,
    "manual_seed_all": None,
    "reset_peak_memory_stats": None,
}


def install():
    replacements = {
        **{name: _answering(answer) for name, answer in _ANSWERS.items()},
        **dict.fromkeys(["Stream", "Event", "current_stream"], _Stream),
        **dict.fromkeys(["stream", "device"], _Selection),
        "CUDAGraph": graphs.Graph,
        "graph": graphs.capture,
        "is_current_stream_capturing": graphs.is_capturing,
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    _install_pinning()
    _install_resizing()


def _answering(answer):
    return lambda *_args, **_options: answer


class _Stream:
    """And event. All work is done by the time its operator returns."""

    cuda_stream = 0

    def __init__(self, *_args, **_options):
        pass

    def record_event(self):
        return self

    wait_stream = wait_event = synchronize = record = _answering(None)


class _Selection(nullcontext):
    def __init__(self, *_args, **_options):
        super().__init__()


def _install_pinning():
    allocate = torch.empty

    def empty(*args, pin_memory=False, **options):
        tensor = allocate(*args, **options)
        if pin_memory:
            tensor.untyped_storage().was_pinned = True
        return tensor

    torch.empty = empty
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.is_pinned = lambda tensor: getattr(tensor.untyped_storage(), "was_pinned", False)


def _install_resizing():
    """FSDP frees and allocates its weights in this way."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if storage.device.type != "cuda":
            return resize_on_host(storage, size)
        library().resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.resize_ = resize_
