"""A launcher's settings, in the config's terms."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.engine.config import Idle

_OFFLOADED: dict[str, Idle] = {"optimizer": "optimizer", "param": "weights"}


class LauncherSetting(NamedTuple):
    source: str  # the setting, and where it stands
    value: Any


@dataclass
class LauncherSettings:
    keys: list[tuple[str, LauncherSetting]] = field(default_factory=list)  # with the config's key
    not_precisions: list[LauncherSetting] = field(default_factory=list)
    offloads: dict[Idle, LauncherSetting] = field(default_factory=dict)
    deepspeed: dict[str, Any] = field(default_factory=dict)  # for the engine itself
    left_out: list[str] = field(default_factory=list)  # each with its reason

    def want(self, key: str, source: str, value: Any) -> None:
        if value != "auto":
            self.keys.append((key, LauncherSetting(source, value)))

    def want_offload(self, of: str, source: str, device: Any) -> None:
        if device not in ("auto", "cpu", "none", None):
            raise UsageError(f"{source}: onetrunk offloads to cpu or none, but this is {device!r}.")
        if device != "auto":
            self.offloads[_OFFLOADED[of]] = LauncherSetting(source, device == "cpu")

    def leave_out(self, source: str, reason: str) -> None:
        self.left_out.append(f"Not used: {source}, since {reason}.")

    def leave_out_accumulation(self, source: str) -> None:
        self.leave_out(source, "a batch takes as many passes as memory.micro_batch_tokens needs")
