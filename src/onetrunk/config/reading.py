"""From a file, a recipe or a dict to a checked Config with absolute paths."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from onetrunk import recipes
from onetrunk.config.mistakes import explain
from onetrunk.config.overrides import apply_overrides
from onetrunk.config.paths import anchor_paths
from onetrunk.config.schema import Config
from onetrunk.config.writing import refuse_placeholders
from onetrunk.config.yaml_text import read_sections
from onetrunk.errors import UsageError
from onetrunk.rows.config import is_dataset
from onetrunk.section import Section

Schema = TypeVar("Schema", bound=Section)
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    if isinstance(source, Config | Mapping):
        return load_sections(Config, source, overrides)
    path = _find(os.fspath(source))
    raw = _containers_copied(read_sections(path))
    anchor_paths(raw, path.parent)
    return load_sections(Config, raw, overrides)


def load_sections(schema: type[Schema], sections: Any, overrides: Sequence[str]) -> Schema:
    raw = _containers_copied(sections)  # YAML aliases would let one override change two keys
    apply_overrides(raw, overrides)
    anchor_paths(raw, Path.cwd())
    refuse_placeholders(raw)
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


def _containers_copied(value: Any) -> Any:
    """Sections as dicts that are safe to edit. Models, functions and datasets are not copied."""
    if is_dataset(value):
        return value
    if isinstance(value, Section):
        return {key: _containers_copied(item) for key, item in value}
    if isinstance(value, Mapping):
        return {key: _containers_copied(item) for key, item in value.items()}
    return [_containers_copied(item) for item in value] if isinstance(value, list) else value
