"""What a person sees of a run: a live bar on a terminal, plain lines anywhere else."""

from collections import deque
from collections.abc import Iterable
from datetime import timedelta
from math import nan
from pathlib import Path
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.engine.memory.planner import Forecast
from onetrunk.engine.memory.verdict import gib
from onetrunk.model.loading.weights import Held, count_of
from onetrunk.monitoring.terminal.console import one_line, plain_console, print_line
from onetrunk.monitoring.terminal.plan import devices, settings_line
from onetrunk.scoring.evaluation.result import Evaluation, Sample

_SAMPLES_SHOWN = 5


class Display:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = plain_console()
        self._console.quiet = not ranks.world.is_first
        self._is_live = self._console.is_terminal and ranks.world.is_first
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not self._is_live,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", total=steps)
        self._recent_seconds: deque[float] = deque(maxlen=20)

    def __enter__(self) -> Self:
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bar.stop()

    def started(
        self,
        weights: Iterable[Held],
        running: tuple[str, int],
        forecast: Forecast,
        fast_paths: dict[str, bool],
    ) -> None:
        counts = [(count_of(weight), weight.requires_grad) for weight in weights]
        total, trained = sum(n for n, _ in counts), sum(n for n, trains in counts if trains)
        active = ", ".join(name for name, is_on in fast_paths.items() if is_on) or "none"
        where = f"on {devices(forecast, *running)}, in {forecast.job.model.numerics}"
        self._line(f"Training {trained:,} of {total:,} weights {where}. Fast paths: {active}.")
        sizes = f"{gib(forecast.peak_bytes)} of {gib(forecast.hardware.limit)}"
        self._line(f"Planned for {sizes}: {settings_line(forecast)}.")

    def resumed(self, step: int, folder: Path) -> None:
        self._bar.update(self._task, completed=step)
        self._line(f"Resuming {folder} after step {step} of {self._steps}.")

    def stepped(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        self._recent_seconds.append(metrics["seconds"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - step)))
        reward = "first_reward" if "first_reward" in metrics else "reward"  # before any resampling
        names = (reward, "kl") if reward in metrics else ("loss", "accuracy")
        figures = "  ".join(f"{name} {metrics[name]:z.3f}" for name in names if name in metrics)
        line = (
            f"step {step}/{self._steps}  {figures}  "
            f"{metrics['tokens_per_second']:,.0f} tokens/s  "
            f"{gib(metrics['peak_memory_bytes'])}  {left} left"
        )
        if self._is_live:
            self._bar.update(self._task, completed=step, description=line)
        else:
            self._line(line)
        held_out = [
            f"{name.removeprefix('eval/')} {value:z.3f}"
            for name, value in metrics.items()
            if name.startswith("eval/") and not name.startswith(("eval/initial/", "eval/reward/"))
        ]
        if held_out and step < self._steps:
            self._line(f"held out: {'  '.join(held_out)}")

    def finished(self, before: Evaluation | None, after: Evaluation | None, saved: Path) -> None:
        columns = {name: e for name, e in (("before", before), ("after", after)) if e is not None}
        if after is not None:
            for at, sample in enumerate(after.samples[:_SAMPLES_SHOWN]):
                if "completion" in sample:
                    self._compare({name: found.samples[at] for name, found in columns.items()})
            table = Table(f"{after.rows} held-out rows", *columns, box=None)
            for name in after.measurements:
                figures = (found.metrics.get(f"eval/{name}", nan) for found in columns.values())
                table.add_row(Text(name), *(f"{figure:z.3f}" for figure in figures))
            self._line("")
            self._console.print(table)
        self._line(f"\nSaved the model to {saved}")

    def _compare(self, samples: dict[str, Sample]) -> None:
        prompt = samples["after"]["prompt"]
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        self._line(f"\n{one_line(text)}", style="bold")
        for label, sample in samples.items():
            reward = f"{sample['reward']:5.2f}  " if "reward" in sample else ""
            self._line(f"  {label:<6} {reward}{one_line(sample['completion'])}")

    def _line(self, text: str, style: str | None = None) -> None:
        print_line(self._console, text, style)
