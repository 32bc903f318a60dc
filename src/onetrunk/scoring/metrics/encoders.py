"""What the metrics that have a model share."""

import logging
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from transformers.utils.hub import cached_file

from onetrunk.engine.memory.budget import Budget

logger = logging.getLogger(__name__)

_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")


class EncoderMetric(ABC):
    """A metric with a model of its own, which is planned for before it is loaded."""

    context: int  # tokens

    @abstractmethod
    def hollow(self) -> Any:
        """Build the model on the meta device."""

    @abstractmethod
    def load(self, budget: Budget) -> None: ...


def announce_download(key: str, name: str, metric: str) -> None:
    """Warn if the weights are not on disk, since a metric's name alone can ask for gigabytes."""
    for file in _WEIGHT_FILES:
        with suppress(OSError):
            if cached_file(name, file, local_files_only=True):
                return
    logger.warning(f"{key}: downloading {name} for {metric}.")
