"""Which engines a job may run on, and what each can move to the host."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from onetrunk.engine.config import EngineKind, Idle

SHARDING: tuple[EngineKind, ...] = ("fsdp", "zero3")  # these shard the weights too


@dataclass(frozen=True)
class Setup:
    """What the config, and a launcher's file, leave to the planner."""

    engines: tuple[EngineKind, ...] = ("none",)
    offloads: Mapping[Idle, bool] = field(default_factory=dict)  # those that are decided
    deepspeed: Mapping[str, Any] = field(default_factory=dict)  # settings that it gets as they are

    def allows(self, engine: EngineKind, offload: Sequence[Idle]) -> bool:
        is_as_decided = all((part in offload) == moved for part, moved in self.offloads.items())
        return engine in self.engines and is_as_decided

    def offload_choices(self, engine: EngineKind, idle: Sequence[Idle]) -> list[tuple[Idle, ...]]:
        """From the least to the most."""
        forced = tuple(part for part, is_moved in self.offloads.items() if is_moved)
        free = [part for part in idle if part not in self.offloads]
        choices = (forced + some for some in _subsets(free))
        return [choice for choice in choices if not offload_obstacle(engine, choice)]


def offload_obstacle(engine: EngineKind, offload: Sequence[Idle]) -> str | None:
    if engine not in SHARDING:
        return "only FSDP and ZeRO-3 can offload weights" if "weights" in offload else None
    if snapshots := [part for part in ("reference", "mask_policy") if part in offload]:
        return f"the {snapshots[0]} is sharded with the other weights, and is offloaded as those"
    if "weights" in offload and "optimizer" not in offload:
        return "weights can be offloaded only together with the optimizer"
    if engine == "fsdp" and "optimizer" in offload and "weights" not in offload:
        return "FSDP offloads the optimizer only together with the weights"
    return None


def _subsets(parts: Sequence[Idle]) -> Iterator[tuple[Idle, ...]]:
    for size in range(len(parts) + 1):
        yield from combinations(parts, size)
