"""The processes of a run. Each runs the same code, and a process that is alone pays nothing.

Every function here that involves the others has to be called by all of them, in the same order.
"""

from onetrunk.engine.ranks.collectives import (
    all_gather,
    all_gather_int,
    all_sum,
    all_to_all,
    broadcast,
    is_shared,
    on_every_rank,
    on_rank_zero,
    supervised,
    tensor_on_rank_zero,
)
from onetrunk.engine.ranks.world import world

__all__ = [
    "all_gather",
    "all_gather_int",
    "all_sum",
    "all_to_all",
    "broadcast",
    "is_shared",
    "on_every_rank",
    "on_rank_zero",
    "supervised",
    "tensor_on_rank_zero",
    "world",
]
