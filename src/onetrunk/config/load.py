"""From a file, a recipe or a dict to a checked Config with absolute paths."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from onetrunk import recipes
from onetrunk.config.importers.conversion import settle_marks
from onetrunk.config.importers.detect import own_sections
from onetrunk.config.messages import explain
from onetrunk.config.overrides import apply_overrides
from onetrunk.config.paths import anchor_paths
from onetrunk.config.save import refuse_placeholders
from onetrunk.config.schema import Config
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.data.config import is_dataset
from onetrunk.data.sources.limits import CONFIG
from onetrunk.methods.own import by_reference

Schema = TypeVar("Schema", bound=Section)
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

_SOURCES = (("data", "train"), ("data", "eval"))  # rows have limits of their own


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    if isinstance(source, Config | Mapping):
        return load_sections(Config, source, overrides)
    path = _find(os.fspath(source))
    raw = own_sections(os.fspath(source), read_sections(path))
    anchor_paths(raw, path.parent)
    return load_sections(Config, raw, overrides)


def load_sections(schema: type[Schema], sections: Any, overrides: Sequence[str]) -> Schema:
    raw = _Copier().copied(sections)
    if overrides:
        anchor_paths(raw, Path.cwd())  # which also makes a section of `model: NAME`
        apply_overrides(raw, overrides)
        raw = _Copier().copied(raw)  # the limits are on the whole
    anchor_paths(raw, Path.cwd())
    refuse_placeholders(raw)
    settle_marks(raw)
    try:
        return schema.model_validate(raw)
    except ValidationError as error:
        raise UsageError(explain(error.errors())) from None


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name).absolute()
    if name in recipes.names():
        return recipes.path(name)
    raise UsageError(f"There is no file or recipe {name!r}. Recipes: {', '.join(recipes.names())}.")


class _Copier:
    """Sections as dicts that are safe to edit. Models, functions and rows are not copied."""

    def __init__(self) -> None:
        self._characters = self._values = 0

    def copied(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        try:
            CONFIG.check_counts(self._characters, self._values, len(path))
        except UsageError as error:
            raise UsageError(f"{'.'.join(map(str, path[:2]))}: {error}") from None
        if is_dataset(value) or (path in _SOURCES and isinstance(value, list | tuple)):
            return value
        value = by_reference(value) if path == ("method",) else value  # a copy loses the class
        if isinstance(value, Section | Mapping):
            items = value if isinstance(value, Section) else value.items()
            return {key: self.copied(item, (*path, key)) for key, item in items}
        if type(value) is tuple or isinstance(value, list):
            copies = [self.copied(item, (*path, at)) for at, item in enumerate(value)]
            return copies if isinstance(value, list) else tuple(copies)
        return value
