"""A forecast as it is shown to the user."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.engine.memory.fast_paths import foresee_fast_paths
from onetrunk.engine.memory.planner import Forecast


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


@dataclass(frozen=True)
class PlanReport:
    forecast: Forecast
    alternatives: Mapping[str, Forecast] = field(default_factory=dict)  # by the change they need

    def required(self) -> Forecast:
        if not self.forecast.fits:
            raise UsageError(self.refusal)
        return self.forecast

    @property
    def fast_paths(self) -> list[str]:
        forecast = self.forecast
        return foresee_fast_paths(forecast.job, forecast.plan, forecast.hardware.processes)

    @property
    def refusal(self) -> str:
        forecast, hardware = self.forecast, self.forecast.hardware
        if forecast.needed_bytes > hardware.limit:
            key, need = "limit", f"{gib(forecast.needed_bytes)} on {hardware.device}"
            limit = hardware.limit
        else:
            key, need = "host_limit", f"{gib(forecast.host_bytes)} of host memory"
            limit = hardware.host_limit or 0
        lines = [f"memory.{key}: the job needs {need} at its leanest, and there are {gib(limit)}."]
        if self.alternatives:
            lines.append("With these changes it would need:")
        for change, other in sorted(self.alternatives.items(), key=lambda e: -e[1].needed_bytes):
            size = other.needed_bytes if key == "limit" else other.host_bytes
            lines.append(f"{gib(size):>12}  {'fits' if other.fits else 'too much':<8}  {change}")
        return "\n".join(lines)

    def report(self) -> dict[str, Any]:
        forecast, hardware = self.forecast, self.forecast.hardware
        return {
            "fits": forecast.fits,
            "peak_bytes": forecast.peak_bytes,
            "limit_bytes": hardware.limit,
            "host_peak_bytes": forecast.peak_bytes if hardware.is_cpu else forecast.host_bytes,
            "host_limit_bytes": hardware.limit if hardware.is_cpu else hardware.host_limit,
            "device": str(hardware.device),
            "processes": hardware.processes,
            "engine": forecast.plan.engine,
            "precision": forecast.job.model.numerics.precision,
            "settings": forecast.settings,
            "fast_paths": self.fast_paths,
            "parts": forecast.peaks.parts,
            "phases": {
                name: {"bytes": peak.device, "host_bytes": peak.host or peak.device}
                for name, peak in forecast.phases.items()
            },
            "alternatives": [
                {"change": change, "peak_bytes": other.needed_bytes, "fits": other.fits}
                for change, other in self.alternatives.items()
            ],
        }
