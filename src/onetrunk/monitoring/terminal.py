"""What the terminal shows: a run's progress, and the tables of `plan` and `eval`."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from math import ceil, inf, nan
from pathlib import Path
from statistics import fmean
from textwrap import fill
from typing import Any, Self

from rich.console import Console, RenderableType
from rich.measure import Measurement
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column, Table
from rich.text import Text

from onetrunk.core.errors import harmless
from onetrunk.core.types import Messages, Metrics
from onetrunk.engine import ranks
from onetrunk.engine.memory.planner import Forecast
from onetrunk.engine.memory.verdict import PlanReport, gib
from onetrunk.model.loading.weights import Held, count_of
from onetrunk.monitoring.figures import fold, list_figures, list_step_figures
from onetrunk.monitoring.transcript import list_turns
from onetrunk.scoring.evaluation.result import Evaluation, Sample

_CHARACTERS_SHOWN = 300
SAMPLES_SHOWN = 5
_LASTING_STEPS = 20  # of a run, that stay on a terminal above the bar

_ENGINES = {"ddp": "DDP", "fsdp": "FSDP2"} | {f"zero{n}": f"DeepSpeed ZeRO-{n}" for n in (1, 2, 3)}


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def print_line(console: Console, text: str, style: str | None = None) -> None:
    console.print(_as_text(console, text), style=style, soft_wrap=True)


def _as_text(console: Console, text: str) -> Text:
    """Make text that the console shows as it stands, and can encode."""
    return Text(harmless(text).encode(console.encoding, "replace").decode(console.encoding))


def one_line(text: str) -> str:
    text = " ".join(harmless(text).split())
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def format_transcript(messages: Messages) -> str:
    """Write each text and call after its role. Later lines are indented, so none looks like one."""
    lines = (f"{role}: {harmless(text).strip()}" for role, text in list_turns(messages))
    return "\n".join("\n  ".join(line.splitlines()) for line in lines)


class _Bar(Progress):
    """A bar with the latest figures under it."""

    figures: RenderableType = ""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield self.figures


class Display:
    """A run's progress: a live bar on a terminal, and a line for each step anywhere else."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = plain_console()
        self._console.quiet = not ranks.world.is_first
        # A run goes on, or saves, after its terminal or pipe has closed. rich would exit.
        self._console.on_broken_pipe = lambda: None  # type: ignore[method-assign]
        self._is_live = self._console.is_terminal and ranks.world.is_first
        self._bar = _Bar(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not self._is_live,
            refresh_per_second=2,
            transient=True,
        )
        self._task = self._bar.add_task("starting", total=steps)
        self._recent_seconds: deque[float] = deque(maxlen=20)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            with suppress(OSError):
                self._bar.stop()

    def started(
        self, weights: Iterable[Held], running: tuple[str, int], forecast: Forecast
    ) -> None:
        counts = [(count_of(weight), weight.requires_grad) for weight in weights]
        total, trained = sum(n for n, _ in counts), sum(n for n, trains in counts if trains)
        where = f"on {devices(forecast, *running)}, in {forecast.job.model.numerics}"
        self._sentence(f"Training {trained:,} of {total:,} weights {where}.")
        sizes = f"{gib(forecast.peak_bytes)} of {gib(forecast.hardware.limit)}"
        self._sentence(f"Planned for {sizes}: {settings_line(forecast)}.")

    def resumed(self, step: int, folder: Path) -> None:
        self._bar.update(self._task, completed=step)
        self._line(f"Resuming {folder} after step {step} of {self._steps}.")

    def stepped(self, metrics: Metrics) -> None:
        step, steps = int(metrics["step"]), self._steps
        self._recent_seconds.append(metrics["seconds"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (steps - step)))
        place, figures = f"step {step}/{steps}", list_step_figures(metrics)
        speed, memory = metrics["tokens_per_second"], gib(metrics["peak_memory_bytes"])
        costs = [f"{speed:,.0f} tokens/s", memory, f"{left} left"]
        if not self._is_live:
            self._line(self._fold([place, *figures, *costs]))
            return
        self._bar.update(self._task, completed=step, description="  ".join([place, *costs]))
        lasts = step in (1, steps) or step % ceil(steps / _LASTING_STEPS) == 0
        self._bar.figures = "" if lasts else _as_text(self._console, self._fold(figures))
        if lasts:
            self._line(self._fold([place, *figures]))

    def evaluated(self, step: int, evaluation: Evaluation) -> None:
        when = f"at step {step}" if step else "before training"
        heading = f"Held out, {when}. {evaluation.explanation}"
        found = {
            name: own.value for name, own in evaluation.measurements.items() if not own.is_empty
        }
        if self._is_live:
            self._sentence(heading, style="bold")
            self._line(self._fold(["", *list_figures(found)]))
        else:
            self._line(self._fold([heading, *list_figures(found)]))

    def finished(self, before: Evaluation | None, after: Evaluation | None, saved: Path) -> None:
        columns = {name: e for name, e in (("before", before), ("after", after)) if e is not None}
        if after is not None:
            firsts = {
                name: [s for s in own.samples if not s.get("draw")] for name, own in columns.items()
            }
            for at, sample in enumerate(firsts["after"][:SAMPLES_SHOWN]):
                if "completion" in sample:
                    self._compare({name: own[at] for name, own in firsts.items() if at < len(own)})
            headings = (Column(name, justify="right") for name in columns)
            rows = f"{after.rows} held-out row{'s' * (after.rows != 1)}"
            table = Table(Column(rows, overflow="fold"), *headings, box=None)
            for name in after.measurements:
                figures = (found.metrics.get(f"eval/{name}", nan) for found in columns.values())
                cells = (f"{figure:z.3f}" for figure in figures)
                table.add_row(_as_text(self._console, name), *cells)
            self._line("")
            self._sentence(after.explanation)
            with suppress(OSError):
                self._console.print(table)
        self._line(f"\nSaved the model to {saved}")

    def _compare(self, samples: dict[str, Sample]) -> None:
        prompt = samples["after"]["prompt"] or ""
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        self._line(f"\n{one_line(text)}", style="bold")
        for label, sample in samples.items():
            reward = "" if sample.get("reward") is None else f"{sample['reward']:5.2f}  "
            self._line(f"  {label:<6} {reward}{one_line(sample['completion'])}")

    def _fold(self, figures: list[str]) -> str:
        """Fit figures to a terminal. In a log file they stay on one line, for grep."""
        return "\n".join(fold(figures, self._console.width if self._is_live else inf))

    def _sentence(self, text: str, style: str | None = None) -> None:
        self._line(fill(text, self._console.width) if self._is_live else text, style)

    def _line(self, text: str, style: str | None = None) -> None:
        with suppress(OSError):
            print_line(self._console, text, style)


def settings_line(forecast: Forecast) -> str:
    return ", ".join(
        f"{key} [{', '.join(value)}]" if isinstance(value, tuple) else f"{key} {str(value).lower()}"
        for key, value in forecast.settings.items()
    )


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

    parts = _size_table("Held throughout", "Size")
    for name, size in forecast.peaks.parts.items():
        away = " (offloaded)" * forecast.peaks.is_offloaded(name)
        parts.add_row(f"{name.replace('_', ' ')}{away}", gib(size))
    console.print(parts, "")

    rows: dict[str, tuple[int, int | None]] = {
        **forecast.phases,
        "peak, with the allocator's share": (forecast.peak_bytes, forecast.host_bytes),
        "limit": (hardware.limit, hardware.host_limit),
    }
    phases = _size_table("Phase", *(["Process"] if hardware.is_cpu else ["Device", "Host"]))
    for name, sizes in rows.items():
        phases.add_row(name, *(gib(size) if size else "" for size in sizes[: 2 - hardware.is_cpu]))
    console.print(phases)
    print_line(console, f"\nSettings: {settings_line(forecast)}.")
    paths = ", ".join(report.fast_paths) or "none apply"
    print_line(console, f"Fast paths to try: {paths}.")
    if report.fast_paths:
        print_line(console, "Each is used if it proves exact once the weights are loaded.")
    print_line(console, "It fits." if forecast.fits else f"It does not fit.\n{report.refusal}")


def _size_table(title: str, *figures: str) -> Table:
    return Table(title, *(Column(name, justify="right") for name in figures), box=None)


def show_comparison(report: dict[str, Any]) -> None:
    console, (first, *others) = plain_console(), report["models"]
    print_line(console, f"{first['rows']} rows, with 95% intervals. {report['decoding']}")
    for model in report["models"]:
        if model["reference"]:
            print_line(console, f"The reference of {model['model']} is {model['reference']}.")
    if report["generation"] and not report["generation"]["temperature"]:
        print_line(console, "KL is a mean over samples, so it needs --generation.temperature 1.")
    print_line(console, "")
    _print_comparison(console, "", report["models"], "metrics", "win rate over the references")
    if others:
        print_line(console, "")
        _print_comparison(
            console, f"less {first['model']}", others, "against_first", "win rate over it"
        )


def _print_comparison(
    console: Console, title: str, models: list[Any], part: str, wins: str
) -> None:
    table = Table(box=None)
    table.add_column(_as_text(console, title))
    for model in models:
        table.add_column(_as_text(console, model["model"]), justify="right")
    for name in dict.fromkeys(name for model in models for name in model[part]):
        sign = "+" if part == "against_first" and name != "win_rate" else ""
        cells = (_cell(model[part].get(name), sign) for model in models)
        table.add_row(_as_text(console, wins if name == "win_rate" else name), *map(Text, cells))
    # A figure that is cut to fit the terminal would be worse than a long line.
    console.width = Measurement.get(console, console.options.update_width(10_000), table).maximum
    console.print(table)


def _cell(figure: dict[str, Any] | None, sign: str) -> str:
    if figure is None:
        return ""
    digits = f"{sign}z.{3 if abs(figure['value']) < 10 else 1}f"
    ends = ", ".join(format(end, digits) for end in figure["interval"] or ())
    return format(figure["value"], digits) + (f" [{ends}]" if ends else "")
