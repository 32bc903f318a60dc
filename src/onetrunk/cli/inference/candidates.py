"""From the names on a command line to model folders, each with the run that made it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onetrunk.cli.inference.settings import Candidate
from onetrunk.config.runs import run_folder_of, sections_of
from onetrunk.core.errors import UsageError
from onetrunk.training.run_folder.rebuild import loading_flags, rebuild, stored_weights


@contextmanager
def open_candidates(
    labels: Sequence[str], checkpoint: str | None, flags: Sequence[str]
) -> Iterator[list[Candidate]]:
    """A checkpoint becomes a model in a temporary folder."""
    with ExitStack() as temporary:

        def named(label: str) -> Candidate:
            run = run_folder_of(label)
            if run is None or run != Path(label).absolute():
                return Candidate(label, label, sections_of(run) if run else None)
            stored = stored_weights(run, checkpoint)
            if isinstance(stored, Path):
                return Candidate(label, str(stored), sections_of(run))
            folder = temporary.enter_context(TemporaryDirectory(prefix="onetrunk-"))
            rebuild(run, stored, Path(folder), loading_flags(flags))
            return Candidate(label, folder, sections_of(run))

        found = list(map(named, labels))
        if checkpoint is not None and all(one.name == one.label for one in found):
            raise UsageError("--checkpoint chooses among a run folder's models, and none is named.")
        yield found
