"""RLHF for Hugging Face models. docs/python.md says what is public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.monitoring.callbacks import Callback, Running

if TYPE_CHECKING:
    from onetrunk.config.schema import Config
    from onetrunk.core.types import Rollouts, Scores
    from onetrunk.scoring.evaluation.result import Evaluation
    from onetrunk.training.loop import Run, train
    from onetrunk.training.trainer import Trainer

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
    "Evaluation": "scoring.evaluation.result",
    "Rollouts": "core.types",
    "Run": "training.loop",
    "Scores": "core.types",
    "Trainer": "training.trainer",
    "train": "training.loop",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(f"{__name__}.core.versions").require_supported_versions()
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
