"""A run's checkpoints: which there are, which can be trusted, and which to keep."""

import logging
import re
from pathlib import Path

from onetrunk.core.errors import UsageError
from onetrunk.core.files import atomic_remove, remove
from onetrunk.engine.checkpoint import Checkpoint, DamagedError

logger = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shared = path / "shared"

    def folder_of(self, step: int) -> Path:
        return self.path / f"step-{step:06}"

    def steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-([0-9]+)", path.name) for path in self.path.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def at(self, step: int) -> Checkpoint:
        try:
            return Checkpoint.verified(self.folder_of(step))
        except DamagedError as error:
            raise UsageError(f"{self.folder_of(step)} is damaged: {error}.") from None

    def newest_whole(self) -> Checkpoint | None:
        """None only if there is no checkpoint at all."""
        steps = self.steps()
        for folder in map(self.folder_of, reversed(steps)):
            try:
                return Checkpoint.verified(folder)
            except DamagedError as error:
                logger.warning(f"Passing over {folder}, which is damaged: {error}.")
        if steps:
            raise UsageError(
                f"Every checkpoint in {self.path} is damaged. Restore one from a copy, or start "
                "again with --overwrite."
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """The damaged ones that a resume passed over. They may still be of use to someone."""
        for folder in (self.folder_of(later) for later in self.steps() if later > step):
            aside = folder.with_name(f"damaged-{folder.name}")
            remove(aside)
            folder.replace(aside)

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                atomic_remove(self.folder_of(step))
