"""From a file, a recipe or a dict to a checked Config with absolute paths."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from onetrunk import recipes
from onetrunk.config.keys import all_keys, keys_under, types_at
from onetrunk.config.overrides import apply_overrides
from onetrunk.config.schema import Config
from onetrunk.config.writing import refuse_placeholders
from onetrunk.config.yaml_text import parse_yaml
from onetrunk.errors import UsageError, suggest
from onetrunk.section import Section

ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigLike, overrides: Sequence[str] = ()) -> Config:
    if isinstance(source, Config | Mapping):
        raw = _containers_copied(source)
    else:
        path = _find(os.fspath(source))
        raw = _read(path)
        _anchor_paths(raw, path.parent)
    apply_overrides(raw, overrides)
    _anchor_paths(raw, Path.cwd())
    refuse_placeholders(raw)
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise UsageError(_explain(error.errors())) from None


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name).absolute()
    if name in recipes.names():
        return recipes.path(name)
    raise UsageError(f"There is no file or recipe {name!r}. Recipes: {', '.join(recipes.names())}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        raw = parse_yaml(str(path), path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if not isinstance(raw, dict):
        raise UsageError(f"{path} should hold the sections model, data, method and rewards.")
    return _containers_copied(raw)  # YAML aliases would let one override change two keys


def _containers_copied(value: Any) -> Any:
    """Sections as dicts that are safe to edit. Models, functions and datasets are not copied."""
    if isinstance(value, Section):
        return {key: _containers_copied(item) for key, item in value}
    if isinstance(value, Mapping):
        return {key: _containers_copied(item) for key, item in value.items()}
    return [_containers_copied(item) for item in value] if isinstance(value, list) else value


def _anchor_paths(raw: dict[str, Any], base: Path) -> None:
    """Makes input paths absolute. A model's name is a path only if it leads to a folder."""
    if isinstance(raw.get("model"), str | os.PathLike):
        raw["model"] = {"name": raw["model"]}
    rewards = raw.get("rewards")
    entries = rewards if isinstance(rewards, list) else []
    for section, keys in [
        (raw.get("data"), ("train", "eval")),
        (raw.get("model"), ("name", "tokenizer")),
        *((entry, ("model", "function")) for entry in entries),
    ]:
        for key in keys:
            if isinstance(section, dict) and isinstance(section.get(key), str | os.PathLike):
                section[key] = _anchored(key, os.fspath(section[key]), base)


def _anchored(key: str, value: str, base: Path) -> str:
    path = os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111 (never raises)
    if key == "function":
        is_path = value.rpartition(":")[0].endswith(".py")
    else:
        is_path = key in ("train", "eval") or Path(path).is_dir() or value.startswith(".")
    return path if value and is_path else value


def _explain(errors: list[ErrorDetails]) -> str:
    """A line for each faulty key. The alternatives of a union share one."""
    lines: dict[str, str] = {}
    for error in errors:
        if error["type"] == "default_factory_not_called":  # a consequence of another error
            continue
        path = [part for part in error["loc"] if not str(part).startswith("<")]
        if error["type"] == "extra_forbidden":
            message = f"unknown key. {_nearest_key(path)}"
        else:
            while path and not types_at(path):  # the name of a union's alternative
                path.pop()
            message = _message(error)
        lines.setdefault(".".join(map(str, path)) or "config", message)
    return "\n".join(f"{key}: {message}" for key, message in lines.items())


def _nearest_key(path: list[str | int]) -> str:
    if elsewhere := [".".join(key) for key in all_keys() if key[-1] == path[-1]]:
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(str(path[-1]), keys_under(path[:-1]))


def _message(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "this key is required."
    if error["type"] == "value_error":
        return f"{error['ctx']['error']}."
    if error["type"] == "model_type":
        return f"should be a section with keys, but is {error['input']!r:.60}."
    return f"{error['msg'].removeprefix('Input ')}, but is {error['input']!r:.60}."
