"""Tensors that wait in host memory while they are idle."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

OPTIMIZER_PIECES = 16  # the device holds one such part of an offloaded state, and one weight's more

_ALIGNMENT, _LARGE_SLAB = 512, 2**31
_TRIAL_NUMBERS = 2**21  # a copy of so many outlasts the launch of a kernel, so a race would show

Pieces = Sequence[Sequence[Tensor]]


def to_host(tensor: Tensor) -> Tensor:
    return tensor.cpu()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


def park(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        tensor.data = to_host(tensor.data)


def fetch(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        tensor.data = to_device(tensor.data, device)


class Link:
    """Copies tensors between the host and a device. Each copy is complete when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def settle(self, tensors: Sequence[Tensor]) -> None:
        """Move the tensors to the host memory in which they wait."""
        park(tensors)

    @contextmanager
    def visit(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Hold the tensors on the device during the block. Changes to them are lost."""
        homes = [tensor.data for tensor in tensors]
        try:
            fetch(tensors, self._device)
            yield
        finally:
            _set_data(tensors, homes)

    def work_through(self, pieces: Pieces, work: Callable[[int], object], room: int) -> None:
        """Bring each piece to the device, call `work` with its number, and copy it back.

        Two pieces are on the device at once only if they fit in `room` bytes.
        """
        for number, piece in enumerate(pieces):
            fetch(piece, self._device)
            work(number)
            park(piece)


@dataclass
class _Trip:
    tensors: Sequence[Tensor]
    homes: list[Tensor]
    copies: list[Tensor]  # on the device
    copied: torch.cuda.Event  # the last copy, either way


class OverlappedLink(Link):
    """Copies run beside the computation, from and to pinned memory, on a stream for each way.

    Device memory belongs to the computing stream, and is freed only once that has waited for the
    copies. With `record_stream`, it would stay taken for as long as the host runs ahead.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._inward, self._outward = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._can_pin = True

    def settle(self, tensors: Sequence[Tensor]) -> None:
        if self._can_pin:
            loose = [tensor for tensor in tensors if tensor.numel() and not tensor.is_pinned()]
            try:
                _pin(loose)
            except RuntimeError as error:  # copies from ordinary memory keep their order too
                self._can_pin = False
                logger.warning(f"memory.offload: copies are slower, since pinning failed: {error}")
        super().settle([tensor for tensor in tensors if not tensor.is_pinned()])

    @contextmanager
    def visit(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        trip = self._bring(tensors)
        try:
            self._wait_for(trip)
            _set_data(tensors, trip.copies)
            yield
        finally:
            _set_data(tensors, trip.homes)
            trip.copied.synchronize()  # the host may now write to its copies

    def work_through(self, pieces: Pieces, work: Callable[[int], object], room: int) -> None:
        """Work on each piece in turn, fetching it while the one before is copied back."""
        sizes = [sum(tensor.nbytes for tensor in piece) for piece in pieces]
        trips: list[_Trip] = []
        try:
            for number, piece in enumerate(pieces):
                if trips and sizes[number - 1] + sizes[number] > room:
                    self._wait_for(trips.pop())
                trips.append(self._bring(piece))
                self._wait_for(trips[-1])
                _set_data(piece, trips[-1].copies)
                work(number)
                self._send_back(trips[-1])
                if len(trips) > 1:
                    self._wait_for(trips.pop(0))
        finally:
            for trip in trips:
                _set_data(trip.tensors, trip.homes)
            self._inward.synchronize()
            self._outward.synchronize()  # the host may now read its copies

    def _bring(self, tensors: Sequence[Tensor]) -> _Trip:
        homes = [tensor.data for tensor in tensors]
        copies = [torch.empty_like(home, device=self._device) for home in homes]
        return _Trip(tensors, homes, copies, self._copy(self._inward, copies, homes))

    def _send_back(self, trip: _Trip) -> None:
        trip.copied = self._copy(self._outward, trip.homes, trip.copies)
        _set_data(trip.tensors, trip.homes)

    def _wait_for(self, trip: _Trip) -> None:
        torch.cuda.current_stream(self._device).wait_event(trip.copied)

    def _copy(
        self, stream: torch.cuda.Stream, targets: list[Tensor], sources: list[Tensor]
    ) -> torch.cuda.Event:
        # Queued kernels may still write the sources, or use the memory that the targets were given.
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return stream.record_event()


@cache
def link_to(device: torch.device) -> Link:
    return overlapped_if_exact(device) if device.type == "cuda" else Link(device)


def overlapped_if_exact(device: torch.device) -> Link:
    plain = Link(device)
    try:
        overlapped = OverlappedLink(device)
        if all(map(torch.equal, _run_trial(overlapped), _run_trial(plain))):
            return overlapped
        fault = "they give other numbers than plain ones"
    except RuntimeError as error:
        fault = str(error)
    logger.warning(f"memory.offload: overlapped copies are off, which is slower: {fault}")
    return plain


def _run_trial(link: Link) -> list[Tensor]:
    pieces = [[torch.arange(_TRIAL_NUMBERS, dtype=torch.int32) + start] for start in range(4)]
    tensors = [tensor for piece in pieces for tensor in piece]
    link.settle(tensors)

    def change(by: int, number: int) -> None:
        pieces[number][0].mul_(by).add_(number)

    for by, room in ((2, 2 * tensors[0].nbytes), (3, 0)):
        link.work_through(pieces, partial(change, by), room)
    with link.visit(tensors):
        return [to_host(-tensor) for tensor in reversed(tensors)]  # the last to arrive comes first


def _pin(tensors: list[Tensor]) -> None:
    """Move tensors into shared slabs of pinned memory, which torch rounds up to powers of two."""
    sizes = {tensor: -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors}
    left = sum(sizes.values())
    spaces: list[Tensor] = []  # the unused end of each slab
    for tensor in sorted(sizes, key=sizes.__getitem__, reverse=True):
        size = sizes[tensor]
        at = next((at for at, space in enumerate(spaces) if len(space) >= size), len(spaces))
        if at == len(spaces):
            enough = 1 << (size - 1).bit_length()
            fillable = min(1 << (left.bit_length() - 1), _LARGE_SLAB)
            spaces.append(torch.empty(max(enough, fillable), dtype=torch.uint8, pin_memory=True))
        # A fused optimizer wants its state laid out as the weight is.
        strides = torch.empty_like(tensor.data, device="meta").stride()
        home = spaces[at][:size].view(tensor.dtype).as_strided(tensor.shape, strides)
        tensor.data = home.copy_(tensor.data)
        spaces[at], left = spaces[at][size:], left - size


def _set_data(tensors: Sequence[Tensor], contents: Sequence[Tensor]) -> None:
    for tensor, content in zip(tensors, contents, strict=True):
        tensor.data = content


class OffloadedWeights:
    """Weights that no pass changes. The host keeps its copy, so they travel one way only."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        self._tensors = list(tensors)
        self._link = link_to(device) if self._tensors else Link(device)
        self._link.settle(self._tensors)

    @contextmanager
    def visiting(self) -> Iterator[None]:
        with self._link.visit(self._tensors):
            yield


def own_weights(twin: nn.Module | None, policy: nn.Module) -> list[nn.Parameter]:
    shared = set(policy.parameters())
    return [] if twin is None else [p for p in twin.parameters() if p not in shared]
