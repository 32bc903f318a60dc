"""This process's place among the others."""

from dataclasses import dataclass, field

import torch
from torch.distributed import ProcessGroup

from onetrunk.engine.ranks.pulse import Pulse
from onetrunk.engine.ranks.watchdog import Watch


@dataclass
class World:
    rank: int = 0
    count: int = 1
    on_this_machine: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    gpus_in_use: frozenset[int] = frozenset()  # by any process, as the first one numbers them
    # For small messages and long waits. It is on the CPU, so no GPU spins or synchronises for it.
    control: ProcessGroup | None = None
    pulse: Pulse = field(default_factory=Pulse)
    watch: Watch | None = None
    is_in_step: bool = True

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_alone(self) -> bool:
        return self.count == 1


world = World()  # filled in by `joining.join`
