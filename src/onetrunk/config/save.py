"""A config as a file that repeats the run."""

import inspect
import json
import os
import re
from collections.abc import Callable
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.schema import Config
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, write_text
from onetrunk.data.config import is_dataset

ROW_FILES = {"train": "data/train.jsonl", "eval": "data/eval.jsonl"}

_PLACEHOLDER = "python_object"
SECTIONS = (
    *("model", "data", "method", "generation", "rewards", "evaluation", "optimizer"),
    *("memory", "speed", "distributed", "run", "trackers", "callbacks"),
)


class QuotingDumper(yaml.SafeDumper):
    """Quotes whatever might be read as something else, such as `1e-5` or an odd space."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z/_][\w./-]*", data, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_word else '"')


QuotingDumper.add_representer(str, QuotingDumper.represent_str)


def drop_unused_keys(config: Config, written: dict[str, Any]) -> None:
    for key in config.method.unused_keys:
        *sections, name = key.split(".")
        reduce(getitem, sections, written).pop(name, None)


def write_config(config: Config, folder: Path) -> None:
    """Write `config.yaml`, and beside it any rows that were given in Python."""
    written = {key: plain(getattr(config, key), _yaml_key) for key in SECTIONS}
    drop_unused_keys(config, written)
    written["model"]["load_kwargs"].pop("token", None)  # run folders get shared
    for split, file in ROW_FILES.items():
        if isinstance(getattr(config.data, split), list):
            rows = written["data"][split]
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            if f'"{_PLACEHOLDER}":' in lines:
                written["data"][split] = {_PLACEHOLDER: "rows that JSON cannot express"}
                continue
            written["data"][split] = file
            write_text(folder / file, lines)
    write_text(
        folder / CONFIG,
        yaml.dump(written, Dumper=QuotingDumper, sort_keys=False, allow_unicode=True),
    )


def plain(value: Any, as_key: Callable[[Any], Any] = str) -> Any:
    """Convert a value to what YAML can hold, with placeholders for Python objects."""
    if is_dataset(value):  # it may be far too large to copy
        return {_PLACEHOLDER: "a dataset"}
    if isinstance(value, Section):
        value = dict(sorted(value, key=lambda item: item[0] != "name"))
    if isinstance(value, dict):
        return {as_key(key): plain(item, as_key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, as_key) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") and not inspect.isclass(value):
        return value.tolist()
    if isinstance(value, str | int | float | None):
        return value
    return _import_path(value) or {_PLACEHOLDER: getattr(value, "__name__", type(value).__name__)}


def _yaml_key(key: Any) -> Any:
    return key if type(key) is int else str(key)


def _import_path(value: Any) -> str | None:
    """Return `module:name` for a top-level definition, unless importing it would run a script."""
    module = inspect.getmodule(value)
    is_definition = inspect.isfunction(value) or inspect.isclass(value)
    if not is_definition or module is None or module.__name__ == "__main__":
        return None
    name = value.__name__
    if getattr(module, name, None) is not value:
        return None
    is_loose_file = not module.__package__ and getattr(module, "__file__", None)
    return f"{module.__file__ if is_loose_file else module.__name__}:{name}"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and _PLACEHOLDER in value


def holds_placeholder(entry: dict[str, Any]) -> bool:
    return any(map(is_placeholder, [*entry.values(), *entry.get("args", {}).values()]))


def refuse_placeholders(value: Any, path: tuple[str, ...] = ()) -> None:
    if is_placeholder(value):
        key = ".".join(path)
        raise UsageError(
            f"{key}: this run was given {value[_PLACEHOLDER]} as a Python object, which a file "
            f"cannot hold. Set it with --{key}."
        )
    if isinstance(value, dict) or (isinstance(value, list) and path[:1] != ("data",)):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_placeholders(item, (*path, str(part)))
