"""What a person sees of a run: a live bar on a terminal, plain lines anywhere else."""

from collections import deque
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from onetrunk.summary import Evaluation, Sample
from onetrunk.types import Metrics

_SAMPLES_SHOWN = 5
_CHARACTERS_SHOWN = 300


class Display:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._is_live = self._console.is_terminal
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

    def started(self, model: Any, device: str, fast_paths: dict[str, bool]) -> None:
        total = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        active = ", ".join(name for name, is_on in fast_paths.items() if is_on) or "none"
        self._line(f"Training {trained:,} of {total:,} weights on {device}. Fast paths: {active}.")

    def stepped(self, metrics: Metrics) -> None:
        step = int(metrics["step"])
        self._recent_seconds.append(metrics["seconds"])
        left = timedelta(seconds=round(fmean(self._recent_seconds) * (self._steps - step)))
        line = (
            f"step {step}/{self._steps}  reward {metrics['reward']:.3f}  kl {metrics['kl']:z.2f}  "
            f"{metrics['tokens_per_second']:,.0f} tokens/s  "
            f"{metrics['peak_memory_bytes'] / 2**30:.2f} GiB  {left} left"
        )
        if self._is_live:
            self._bar.update(self._task, completed=step, description=line)
        else:
            self._line(line)
        if "eval/reward" in metrics and step < self._steps:
            self._line(
                f"held out: reward {metrics['eval/reward']:.3f}  kl {metrics['eval/kl']:z.2f}"
            )

    def finished(self, before: Evaluation | None, after: Evaluation | None, saved: Path) -> None:
        if before is not None and after is not None:
            for old, new in list(zip(before.samples, after.samples, strict=True))[:_SAMPLES_SHOWN]:
                self._compare(old, new)
            table = Table(f"{len(after.samples)} held-out prompts", "before", "after", box=None)
            for name, value in after.metrics.items():
                cells = (
                    name.removeprefix("eval/"),
                    f"{before.metrics[name]:z.3f}",
                    f"{value:z.3f}",
                )
                table.add_row(*map(Text, cells))
            self._line("")
            self._console.print(table)
        self._line(f"\nSaved the model to {saved}")

    def _compare(self, before: Sample, after: Sample) -> None:
        prompt = before["prompt"]
        text = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        self._line(f"\n{_one_line(text)}", style="bold")
        for label, sample in (("before", before), ("after", after)):
            self._line(f"  {label:<6} {sample['reward']:5.2f}  {_one_line(sample['completion'])}")

    def _line(self, text: str, style: str | None = None) -> None:
        encoding = self._console.encoding
        printable = text.encode(encoding, "replace").decode(encoding)
        self._console.print(printable, style=style, soft_wrap=True)


def _one_line(text: str) -> str:
    """Model output may hold control characters, which a terminal would obey."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
