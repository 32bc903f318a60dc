"""From a file, a recipe or a dict to a checked Config with absolute paths."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from onetrunk import recipes
from onetrunk.config.importers.conversion import settle_marks
from onetrunk.config.importers.detect import convert_if_foreign
from onetrunk.config.messages import explain
from onetrunk.config.overrides import apply_overrides
from onetrunk.config.save import refuse_placeholders
from onetrunk.config.schema import Config
from onetrunk.config.trust import require_trust
from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG as RUN_CONFIG
from onetrunk.core.files import is_run
from onetrunk.data.config import is_dataset, lists_sources
from onetrunk.data.sources.limits import CONFIG
from onetrunk.data.sources.names import looks_like_hub_id
from onetrunk.methods.own import by_reference

Schema = TypeVar("Schema", bound=Section)
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]

_SOURCES = (("data", "train"), ("data", "eval"))  # rows have limits of their own

# Given a value as written and as an absolute path, whether it is a path at all.
_IsPath = Callable[[str, Path], bool]


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    if isinstance(source, Config | Mapping):
        return load_sections(Config, source, overrides)
    path = find_config_file(os.fspath(source))
    stored = read_config_file(path, os.fspath(source))
    raw = _apply_flags(stored, overrides)
    if path.name == RUN_CONFIG and is_run(path.parent):
        require_trust(path.parent, stored, raw)  # validating already imports a method's code
    return _validate(Config, raw)


def read_config_file(path: Path, name: str | None = None) -> dict[str, Any]:
    raw = convert_if_foreign(name or str(path), read_sections(path))
    anchor_paths(raw, path.parent)
    return raw


def load_sections(schema: type[Schema], sections: Any, overrides: Sequence[str]) -> Schema:
    """Apply the flags to a copy of the sections, and validate it against `schema`."""
    return _validate(schema, _apply_flags(sections, overrides))


def _apply_flags(sections: Any, overrides: Sequence[str]) -> dict[str, Any]:
    raw = _Copier().copy(sections)
    if overrides:
        anchor_paths(raw, Path.cwd())  # which also makes a section of `model: NAME`
        apply_overrides(raw, overrides)
        raw = _Copier().copy(raw)  # the limits are on the whole
    anchor_paths(raw, Path.cwd())
    _anchor_outputs(raw)
    return raw


def _validate(schema: type[Schema], raw: dict[str, Any]) -> Schema:
    refuse_placeholders(raw)
    settle_marks(raw)
    try:
        return schema.model_validate(raw)
    except ValidationError as error:
        raise UsageError(explain(error.errors())) from None


def find_config_file(name: str) -> Path:
    if Path(name).is_file():
        return Path(name).absolute()
    if name in recipes.names():
        return recipes.path(name)
    raise UsageError(f"There is no file or recipe {name!r}. Recipes: {', '.join(recipes.names())}.")


class _Copier:
    """Sections as dicts that are safe to edit. Models, functions and rows are not copied."""

    def __init__(self) -> None:
        self._characters = self._values = 0

    def copy(self, value: Any, path: tuple[Any, ...] = ()) -> Any:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        try:
            CONFIG.check_counts(self._characters, self._values, len(path))
        except UsageError as error:
            raise UsageError(f"{'.'.join(map(str, path[:2]))}: {error}") from None
        is_list = path in _SOURCES and isinstance(value, list | tuple)
        if is_list and lists_sources(value):
            value = list(value)
        elif is_list or is_dataset(value):
            return value
        value = by_reference(value) if path == ("method",) else value  # a copy loses the class
        if isinstance(value, Section | Mapping):
            items = value if isinstance(value, Section) else value.items()
            return {key: self.copy(item, (*path, key)) for key, item in items}
        if type(value) is tuple or isinstance(value, list):
            copies = [self.copy(item, (*path, at)) for at, item in enumerate(value)]
            return copies if isinstance(value, list) else tuple(copies)
        return value


def _is_model_path(value: str, path: Path) -> bool:
    return path.is_dir() or value.startswith(".")


def _is_template_path(value: str, path: Path) -> bool:
    return path.exists() or value.startswith(".") or value.endswith((".jinja", ".j2"))


def _is_data_path(value: str, path: Path) -> bool:
    return path.exists() or _is_function_path(value, path) or not looks_like_hub_id(value)


def _is_function_path(value: str, _path: Path) -> bool:
    return value.rpartition(":")[0].endswith(".py")


_CALLS = ("rewards.*", "evaluation.metrics.*", "data.train", "data.eval", "data.prepare")
_PATHS: dict[str, _IsPath] = {
    "model.name": _is_model_path,
    "model.tokenizer": _is_model_path,
    "data.chat_template": _is_template_path,
    **{f"method.{key}": _is_model_path for key in ("critic_from", "teacher", "teacher.model")},
    "distributed.deepspeed_config": lambda *_: True,
    **{f"data.{s}{key}": _is_data_path for s in ("train", "eval") for key in ("", ".name")},
    **{f"{entries}.*.model": _is_model_path for entries in ("rewards", "evaluation.metrics")},
    **{f"{call}{key}": _is_function_path for call in _CALLS for key in (".function", ".args.*")},
    **dict.fromkeys(("rewards.*", "evaluation.metrics.*", "data.prepare"), _is_function_path),
    **dict.fromkeys(("method.name", "callbacks.*", "callbacks.*.callback"), _is_function_path),
    "callbacks.*.args.*": _is_function_path,
    **{f"environment.{key}": _is_function_path for key in ("tools.*", "factory", "factory.*")},
    "sampler.python": lambda value, path: path.exists() or os.sep in value,
    "sampler.dir": lambda *_: True,
}


def anchor_paths(raw: dict[str, Any], base: Path) -> None:
    """Make the input paths in `raw` absolute, taking them as relative to `base`."""
    if isinstance(raw.get("model"), str | os.PathLike):
        raw["model"] = {"name": raw["model"]}
    for key, is_path in _PATHS.items():
        _anchor(raw, key.split("."), is_path, base)
    for key in ("train", "eval") if isinstance(raw.get("data"), dict) else ():
        if isinstance(entries := raw["data"].get(key), list) and lists_sources(entries, base):
            for at, entry in enumerate(entries):
                anchor_paths(alone := {"data": {key: entry}}, base)
                entries[at] = alone["data"][key]


def _anchor_outputs(raw: dict[str, Any]) -> None:
    """Fix the places that trackers and downloads write to, from the present working directory."""
    for key in ("trackers.*.dir", "model.load_kwargs.cache_dir"):
        _anchor(raw, key.split("."), lambda *_: True, Path.cwd())
    for entry in trackers if isinstance(trackers := raw.get("trackers"), list) else ():
        uri = entry.get("uri") if isinstance(entry, dict) else None
        if found := re.fullmatch(r"(sqlite:///|file:|)([^:]+)", str(uri or "")):
            scheme, place = found.groups()
            if scheme or place != "databricks":
                entry["uri"] = scheme + (place if place[0] == "/" else str(Path(place).absolute()))


def _anchor(holder: Any, path: list[str], is_path: _IsPath, base: Path) -> None:
    if path == ["model"] and isinstance(holder, dict) and "judge" in holder:
        return  # a name on the judge's server, even if a folder here has it too
    if path[0] == "*":
        slots: Any = range(len(holder)) if isinstance(holder, list) else ()
        slots = list(holder) if isinstance(holder, dict) else slots
    else:
        slots = path[:1] if isinstance(holder, dict) and path[0] in holder else ()
    for slot in slots:
        if path[1:]:
            _anchor(holder[slot], path[1:], is_path, base)
        elif isinstance(holder[slot], str if is_path is _is_function_path else str | os.PathLike):
            value = os.fspath(holder[slot])
            absolute = os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (never raises)
            holder[slot] = absolute if value and is_path(value, Path(absolute)) else value
