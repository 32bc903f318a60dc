"""What the readers need to know of a run."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from onetrunk.core.errors import UsageError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    """Columns go by their folded names."""

    key: str  # of the source, for messages
    known: frozenset[str]  # columns by which a table's header is found
    texts: frozenset[str] | None  # columns that a model may read; None if any could be
    rewards: frozenset[str]  # columns that have to hold numbers
    run_encoding: str | None  # data.encoding
    is_version_1: bool  # a resumed run has to get the rows that it began with
    encoding: str | None = None  # the source's own
    source: str = ""  # the file, glob, folder or hub id, as the config names it
    # Shared by all of a run's sources: the key and the source that opened each file, and the files
    # whose text depends on `run_encoding`.
    opened: dict[Path, tuple[str, str]] = field(default_factory=dict)
    recoded: set[Path] = field(default_factory=set)

    def is_text(self, column: str) -> bool:
        return column not in self.rewards and (self.texts is None or column in self.texts)

    def claim(self, path: Path) -> None:
        """Refuse a file that another source has opened. The same source may be named again."""
        key, source = self.opened.setdefault(path.resolve(), (self.key, self.source))
        if Path(source).resolve() != Path(self.source).resolve():
            harm = "count twice" if key == self.key else "be both trained and evaluated on"
            self.refuse(
                f"{self.key}: {self.source} reads {path}, as does {source} of {key}, so its rows "
                f"would {harm}. Leave it out of one of them."
            )

    def refuse(self, message: str) -> None:
        """Refuse a doubtful input, unless the run is one that began by reading it."""
        if not self.is_version_1:
            raise UsageError(message)
        logger.warning(message)
