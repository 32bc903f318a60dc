"""Copying values to a device without a host sync.

`torch.tensor(values, device=device)` waits, and so does indexing a tensor with a list.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


def on_device(values: Sequence[Any], device: torch.device) -> Tensor:
    return send(torch.tensor(values, dtype=torch.long, device="cpu"), device)


def send(on_host: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return on_host.to(device)
    return on_host.pin_memory().to(device, non_blocking=True)


@cache
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Copy the values to the device once and keep them, so that a CUDA graph can read them."""
    with torch.inference_mode(False):
        return on_device(values, device)


def take_rows(tensor: Tensor, indices: Sequence[int]) -> Tensor:
    return tensor[on_device(indices, tensor.device)]
