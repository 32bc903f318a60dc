"""RLHF for Hugging Face models. docs/python.md says what is public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onetrunk.callbacks.base import Callback, Running
from onetrunk.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from onetrunk.config.schema import Config
    from onetrunk.evaluation.result import Evaluation
    from onetrunk.loop import Run, train
    from onetrunk.trainer import Trainer
    from onetrunk.types import Rollouts, Scores

__all__ = [
    "Callback",
    "Config",
    "Evaluation",
    "Rollouts",
    "Run",
    "Running",
    "Scores",
    "Trainer",
    "TrainingError",
    "UsageError",
    "train",
]

# Imported on first use, so that `onetrunk --help` does not wait for torch.
_HOMES = {
    "Config": "config.schema",
    "Evaluation": "evaluation.result",
    "Rollouts": "types",
    "Run": "loop",
    "Scores": "types",
    "Trainer": "trainer",
    "train": "loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.versions").require_supported_versions()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
