"""A config as a file that repeats the run."""

import inspect
import json
import os
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.schema import Config
from onetrunk.errors import UsageError
from onetrunk.rows.config import is_dataset
from onetrunk.section import Section

_PLACEHOLDER = "python_object"
_ORDER = (
    *("model", "data", "method", "generation", "rewards"),
    *("evaluation", "optimizer", "memory", "run"),
)


def write_config(config: Config, folder: Path) -> None:
    """Writes `config.yaml` with every default filled in. Rows given in Python go beside it."""
    sections = dict(config) | {"optimizer": config.resolved_optimizer}
    plain = {key: _plain(sections[key]) for key in _ORDER}
    for key in config.method.unused_keys:
        section, _, name = key.rpartition(".")
        del (plain[section] if section else plain)[name]
    plain["model"]["load_kwargs"].pop("token", None)  # run folders get shared
    for split in ("train", "eval"):
        if isinstance(rows := plain["data"][split], list):
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            if f'"{_PLACEHOLDER}":' in lines:
                plain["data"][split] = {_PLACEHOLDER: "rows that JSON cannot express"}
                continue
            plain["data"][split] = f"data/{split}.jsonl"
            (folder / "data").mkdir(exist_ok=True)
            (folder / plain["data"][split]).write_text(lines, encoding="utf-8")
    text = yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)
    (folder / "config.yaml").write_text(text, encoding="utf-8")


def _plain(value: Any) -> Any:
    if is_dataset(value):  # it may be far too large to copy
        return {_PLACEHOLDER: "a dataset"}
    if isinstance(value, Section):
        value = dict(sorted(value, key=lambda item: item[0] != "name"))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    return _import_path(value) or {_PLACEHOLDER: getattr(value, "__name__", type(value).__name__)}


def _import_path(value: Any) -> str | None:
    """For a function at the top of a module. Importing a script would run it, so not for those."""
    module = inspect.getmodule(value)
    if not inspect.isfunction(value) or module is None or module.__name__ == "__main__":
        return None
    name = value.__name__
    if getattr(module, name, None) is not value:
        return None
    is_loose_file = not module.__package__ and getattr(module, "__file__", None)
    return f"{module.__file__ if is_loose_file else module.__name__}:{name}"


def holds_placeholder(entry: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) and _PLACEHOLDER in value for value in entry.values())


def refuse_placeholders(value: Any, path: tuple[str, ...] = ()) -> None:
    if isinstance(value, dict) and _PLACEHOLDER in value:
        key = ".".join(path)
        raise UsageError(
            f"{key}: this run was given {value[_PLACEHOLDER]} as a Python object, which a file "
            f"cannot hold. Set it with --{key}."
        )
    if isinstance(value, dict) or (isinstance(value, list) and path[:1] != ("data",)):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_placeholders(item, (*path, str(part)))
