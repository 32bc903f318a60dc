"""Objects and tensors, from process to process."""

import io
import pickle
from collections.abc import Sequence
from math import prod
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

from onetrunk.ranks.place import world

Value = TypeVar("Value")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor:
            return super().reducer_override(value)
        # A copy of its own elements, since a view would be sent with all that it is a view of.
        flat = value.detach().reshape(-1).cpu().clone(memory_format=torch.contiguous_format)
        return _arrived, (flat.view(torch.uint8).numpy(), value.dtype, value.shape, value.is_cpu)


def _arrived(data: Any, dtype: torch.dtype, shape: torch.Size, is_cpu: bool) -> Tensor:
    tensor = torch.tensor(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
    return tensor.view(shape).to("cpu" if is_cpu else world.device)


def gathered(value: Value) -> list[Value]:
    """Every process's value, by rank. Tensors arrive on the receiver's own device."""
    if world.is_alone:
        return [value]
    _Pickler(file := io.BytesIO()).dump(value)
    received: list[Any] = [None] * world.count
    with world.pulse.waiting():
        dist.all_gather_object(received, file.getvalue(), world.control)
    return [value if at == world.rank else pickle.loads(data) for at, data in enumerate(received)]


def gathered_numbers(number: int) -> list[int]:
    """The same for one integer, in a fraction of the time."""
    if world.is_alone:
        return [number]
    received = list(torch.zeros(world.count, 1, dtype=torch.long))
    with world.pulse.waiting():
        dist.all_gather(received, torch.tensor([int(number)]), world.control)
    return torch.cat(received).tolist()


def from_first(tensor: Tensor) -> Tensor:
    """Overwrites a tensor with the first process's."""
    if not world.is_alone and tensor.numel():
        group = world.control if tensor.is_cpu else None
        with world.pulse.waiting():
            dist.broadcast(tensor.detach().view(-1).view(torch.uint8), 0, group)
    return tensor


def exchanged(parcels: Sequence[Sequence[Tensor]]) -> list[list[Tensor]]:
    """From tensors for each process to tensors from each, straight from device to device."""
    labels = gathered([[(t.dtype, t.shape) for t in parcel] for parcel in parcels])
    if not any(parcel for sender in labels for parcel in sender):
        return [[] for _ in parcels]
    coming = [sender[world.rank] for sender in labels]
    sizes = [[dtype.itemsize * prod(shape) for dtype, shape in parcel] for parcel in coming]
    nothing = torch.empty(0, dtype=torch.uint8, device=world.device)
    sent = torch.cat([nothing, *(t.reshape(-1).view(torch.uint8) for p in parcels for t in p)])
    received = nothing.new_empty(sum(map(sum, sizes)))
    sent_sizes = [sum(tensor.nbytes for tensor in parcel) for parcel in parcels]
    with world.pulse.waiting():
        dist.all_to_all_single(received, sent, list(map(sum, sizes)), sent_sizes)
    pieces = iter(received.split([size for parcel in sizes for size in parcel]))
    return [
        [next(pieces).clone().view(dtype).view(shape) for dtype, shape in parcel]
        for parcel in coming
    ]
