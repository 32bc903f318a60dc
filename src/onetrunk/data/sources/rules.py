"""What the readers need to know of a run."""

import logging
from dataclasses import dataclass

from onetrunk.core.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    """Columns go by their folded names."""

    key: str  # of the source, for messages
    known: frozenset[str]  # columns by which a table's header is found
    texts: frozenset[str] | None  # columns that a model may read; None if any could be
    rewards: frozenset[str]  # columns that have to hold numbers
    encoding: str | None
    is_version_1: bool  # a resumed run has to get the rows that it began with

    def is_text(self, column: str) -> bool:
        return column not in self.rewards and (self.texts is None or column in self.texts)

    def refuse(self, message: str) -> None:
        """Refuse a doubtful input, unless the run is one that began by reading it."""
        if not self.is_version_1:
            raise UsageError(message)
        logger.warning(message)
