"""What a callback is, and what it sees of the run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Running:
    dir: Path
    config: Any  # the Config
    model: Any  # what is being trained, as a transformers or a peft model
    tokenizer: Any
    steps: int
    step: int  # those that are done
    is_stopping: bool = field(default=False, init=False)

    def stop(self) -> None:
        """End the run before its next step, and save it as after its last."""
        self.is_stopping = True


class Callback:
    """Override any of these. With several processes, only the first calls them."""

    def on_start(self, run: Running) -> None:
        """Called once the model is loaded. After a resume, `run.step` is above 0."""

    def on_evaluation(self, run: Running, evaluation: Any) -> None:
        """Called with each evaluation's `metrics` and `samples`. Before training, the step is 0."""

    def on_step(self, run: Running, metrics: dict[str, float]) -> None:
        """Called after a step and any evaluation that was due, with its line in metrics.jsonl."""

    def on_save(self, run: Running, folder: Path) -> None:
        """Called once a checkpoint, `best/` or `model/` is whole on the disk."""

    def on_end(self, run: Running) -> None:
        """Called once the run has ended without an error, and its model is saved."""
