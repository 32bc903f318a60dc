"""The processes of a run. Each runs the same code, and a process that is alone pays nothing.

Every function here that involves the others has to be called by all of them, in the same order.
"""

from onetrunk.ranks.agreement import by_first, each, is_shared, supervised, tensor_by_first
from onetrunk.ranks.messages import exchanged, from_first, gathered, gathered_numbers
from onetrunk.ranks.place import world

__all__ = [
    "by_first",
    "each",
    "exchanged",
    "from_first",
    "gathered",
    "gathered_numbers",
    "is_shared",
    "supervised",
    "tensor_by_first",
    "world",
]
