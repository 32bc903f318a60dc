"""`onetrunk plan` as tables."""

from rich.table import Column, Table

from onetrunk.engine.memory.planner import Forecast
from onetrunk.engine.memory.verdict import PlanReport, gib
from onetrunk.monitoring.terminal.console import plain_console, print_line

_ENGINES = {"ddp": "DDP", "fsdp": "FSDP2"} | {f"zero{n}": f"DeepSpeed ZeRO-{n}" for n in (1, 2, 3)}


def settings_line(forecast: Forecast) -> str:
    def shown(value: object) -> str:
        return f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value).lower()

    return ", ".join(f"{key} {shown(value)}" for key, value in forecast.settings.items())


def devices(forecast: Forecast, engine: str, processes: int) -> str:
    device = forecast.hardware.device
    if engine == "none":
        return str(device)
    return f"{processes} {device.type} process{'es' * (processes > 1)} with {_ENGINES[engine]}"


def show_plan(report: PlanReport) -> None:
    forecast, console = report.forecast, plain_console()
    hardware = forecast.hardware
    where = "each of " * (hardware.processes > 1)
    where += devices(forecast, forecast.plan.engine, hardware.processes)
    print_line(console, f"Predicted for {where}, in {forecast.job.model.numerics}.\n")

    parts = _table("Held throughout", "Size")
    for name, size in forecast.peaks.parts.items():
        away = " (offloaded)" * forecast.peaks.is_offloaded(name)
        parts.add_row(f"{name.replace('_', ' ')}{away}", gib(size))
    console.print(parts, "")

    rows: dict[str, tuple[int, int | None]] = {
        **forecast.phases,
        "peak, with the allocator's share": (forecast.peak_bytes, forecast.host_bytes),
        "limit": (hardware.limit, hardware.host_limit),
    }
    phases = _table("Phase", *(["Process"] if hardware.is_cpu else ["Device", "Host"]))
    for name, sizes in rows.items():
        phases.add_row(name, *(gib(size) if size else "" for size in sizes[: 2 - hardware.is_cpu]))
    console.print(phases)
    print_line(console, f"\nSettings: {settings_line(forecast)}.")
    print_line(console, "It fits." if forecast.fits else f"It does not fit.\n{report.refusal}")


def _table(title: str, *figures: str) -> Table:
    return Table(title, *(Column(name, justify="right") for name in figures), box=None)
