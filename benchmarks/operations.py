"""Sorting the events of torch's profiler by phase and by kind of operation."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

PHASE, OPTIMIZER = "phase/", "Optimizer"  # the marks that the profiled step sets
BLOCKS, HEAD, ATTENTION = "Block products", "Head products", "Attention"
WIDE, ELEMENTWISE, COPIES = "Other vocabulary-wide", "Elementwise", "Copies and fills"
OUTSIDE = "Python and autograd"
KINDS = (BLOCKS, HEAD, ATTENTION, WIDE, ELEMENTWISE, COPIES, OPTIMIZER, OUTSIDE)
NO_PHASE = "other"

_PRODUCTS = {"mm", "addmm", "addmm_", "linear", "mkldnn_linear", "_linear_pointwise"}
# Attention that is spelled out has batched products and a softmax. No weight's product has.
_ATTENTION = {"bmm", "baddbmm", "_softmax", "_safe_softmax", "_softmax_backward_data"}
_COPIES = {"copy_", "cat", "fill_", "zero_", "index", "index_select", "_index_put_impl_"}


def kind_of(name: str, shapes: list[Any], vocabulary: int) -> str:
    """Of an event by itself. The head is known by its width."""
    if name == OPTIMIZER:
        return OPTIMIZER
    library, _, operation = name.partition("::")
    if library not in ("aten", "mkldnn"):
        return OUTSIDE
    is_wide = any(vocabulary in shape for shape in shapes)
    if operation in _PRODUCTS:
        return HEAD if is_wide else BLOCKS
    if is_wide:
        return WIDE
    if operation in _ATTENTION or "scaled_dot_product" in operation:
        return ATTENTION
    return COPIES if operation in _COPIES else ELEMENTWISE


def seconds_by_kind(events: Iterable[Any], vocabulary: int) -> dict[tuple[str, str], float]:
    """By phase and kind. Each event counts without those inside it, so the parts add up."""
    seconds: defaultdict[tuple[str, str], float] = defaultdict(float)

    def count(event: Any, phase: str, around: str) -> None:
        if event.name.startswith(PHASE):
            phase = event.name.removeprefix(PHASE)
        # What one of these does inside, such as copying a bias, is part of its cost.
        is_inside = around in (BLOCKS, HEAD, ATTENTION, OPTIMIZER)
        kind = around if is_inside else kind_of(event.name, event.input_shapes, vocabulary)
        seconds[phase, kind] += event.self_cpu_time_total / 1e6
        for child in event.cpu_children:
            count(child, phase, kind)

    for event in events:
        if event.cpu_parent is None:
            count(event, NO_PHASE, OUTSIDE)
    return dict(seconds)
