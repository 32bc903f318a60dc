"""From the given config and a trial's values to that trial's config."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from itertools import chain, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from onetrunk.config.importers.conversion import settle_marks
from onetrunk.config.importers.detect import convert_if_foreign, detect_library
from onetrunk.config.importers.trlx.sweep import convert_lengths, convert_values, own_key
from onetrunk.config.importers.trlx.task import convert_trlx
from onetrunk.config.load import anchor_paths, find_config_file, load_config
from onetrunk.config.overrides import apply_overrides, set_key
from onetrunk.config.save import refuse_secrets
from onetrunk.config.schema import Config
from onetrunk.config.trust import require_trust
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, is_run
from onetrunk.training.sweep.search import draw_points
from onetrunk.training.sweep.space import Point, Space, Values, format_values

_PROBES = 64  # combinations in which a value is tried before it is refused


class TrialConfig(NamedTuple):
    sections: dict[str, Any]  # as they would be written, with absolute paths and no `run.dir`
    config: Config
    notes: list[str]  # on keys of trlX's that are not carried over exactly


class Configs:
    def __init__(self, name: str, changes: Sequence[str], space: Space) -> None:
        """Read the config once, so that an edit during the sweep reaches no trial."""
        self._path = Path(name, CONFIG).absolute() if is_run(Path(name)) else find_config_file(name)
        self._space, self._space_folder = space, Path(space.file).absolute().parent
        self._flags = [f"--{change}" for change in changes]
        for key in (change.partition("=")[0].replace("-", "_") for change in changes):
            if key == "run.dir":
                raise UsageError("--run.dir: each trial has its own. Name the sweep's with --dir.")
            if any(f"{key}.".startswith(f"{own_key(varied)}.") for varied in space.parameters):
                raise UsageError(f"--{key}: {space.file} sets this in every trial.")
        raw = read_sections(self._path)
        self._is_trlx = detect_library(name, raw) == "trlX"
        self._raw = raw if self._is_trlx else convert_if_foreign(name, raw)

    def build(self, values: Values) -> TrialConfig:
        values = deepcopy(values)
        theirs = {key: values.pop(key) for key in [*values] if key in self._space.trlx_keys}
        sections = deepcopy(self._raw)
        if self._is_trlx:  # only the conversion knows what else depends on a value
            _set_values(sections, theirs)
            conversion = convert_trlx(sections)
            sections = conversion.sections
            notes = [*conversion.changes, *_notes_on(theirs, conversion.needless)]
        else:
            converted, notes = convert_values(theirs)
            values = converted | values
        anchor_paths(sections, self._path.parent)
        stored = deepcopy(sections)
        apply_overrides(sections, self._flags)
        anchor_paths(sections, Path.cwd())
        _set_values(sections, values)
        anchor_paths(sections, self._space_folder)
        if self._path.name == CONFIG and is_run(self._path.parent):
            require_trust(self._path.parent, stored, sections)
        if isinstance(sections.get("run"), dict):
            sections["run"].pop("dir", None)
        settle_marks(sections)
        if theirs and not self._is_trlx:
            _set_values(sections, convert_lengths(theirs, load_config(sections)))
        refuse_secrets(config := load_config(sections))
        return TrialConfig(sections, config, notes)

    def check(self) -> tuple[Point, list[str]]:
        """Refuse a value that no trial could have, and a key whose values all come to the same.

        Return a point whose config is valid, and the notes on the conversion.
        """
        space, generator = self._space, Random(0)
        # The start of a large grid varies only its last keys, so random points follow.
        points = [
            *islice(draw_points(space), _PROBES // 2),
            *([generator.random() for _ in space.parameters] for _ in range(_PROBES // 2)),
        ]
        first, built = self._find_valid(iter(points))
        notes = list(built.notes)
        for index, (key, distribution) in enumerate(space.parameters.items()):
            found = {}
            for quantile in distribution.landmarks:
                tried = ([*p[:index], quantile, *p[index + 1 :]] for p in chain([first], points))
                value = format_values({key: distribution.at(quantile)})
                try:
                    found[value] = self._find_valid(tried)[1]
                except UsageError as error:
                    raise UsageError(f"{space.file}: no trial can have {value}.\n{error}") from None
                notes += _notes_on([key], found[value].notes)
            if len(found) > 1 and not self._has_effect(index, points):
                raise UsageError(
                    f"{space.file}: the values of {key} all give the same run. Remove it, or any "
                    f"flag that overrules it. {' '.join(_notes_on([key], notes)[:1])}".strip()
                )
        return first, list(dict.fromkeys(notes))

    def _find_valid(self, points: Iterator[Point]) -> tuple[Point, TrialConfig]:
        errors = []
        for point in points:
            try:
                return point, self.build(self._space.values_at(point))
            except UsageError as error:
                errors.append(error)
        raise errors[0]

    def _has_effect(self, index: int, points: list[Point]) -> bool:
        landmarks = list(self._space.parameters.values())[index].landmarks
        for point in points:
            try:
                moved = ([*point[:index], at, *point[index + 1 :]] for at in landmarks)
                first, *others = (self.build(self._space.values_at(p)).sections for p in moved)
            except UsageError:
                return True
            if any(sections != first for sections in others):
                return True
        return False


def _set_values(sections: dict[str, Any], values: Values) -> None:
    for key in sorted(values, key=len):  # a section comes before the keys in it
        set_key(sections, key.split("."), values[key])


def _notes_on(keys: Collection[str], notes: list[str]) -> list[str]:
    return [note for note in notes if note.partition(":")[0] in keys]
