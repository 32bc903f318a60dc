"""A config as a file that repeats the run."""

import inspect
import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import yaml

from onetrunk.config.schema import Config
from onetrunk.core.config_base import Section
from onetrunk.core.errors import UsageError
from onetrunk.core.files import CONFIG, set_aside, write_text
from onetrunk.data.config import PLACEHOLDER, is_dataset, lists_sources
from onetrunk.monitoring.redact import flatten, replace_secrets

logger = logging.getLogger(__name__)

ROW_FILES = {"train": "data/train.jsonl", "eval": "data/eval.jsonl"}

LOGIN_OPTIONS = ("token", "use_auth_token", "proxies")  # of `load_kwargs`, and never written

SECTIONS = (
    *("model", "data", "method", "generation", "sampler", "environment", "rewards"),
    *("evaluation", "optimizer", "memory", "speed", "distributed", "run", "trackers", "callbacks"),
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
    if config.environment is None:
        written.pop("environment", None)
    for name in LOGIN_OPTIONS:  # run folders get shared
        written["model"]["load_kwargs"].pop(name, None)
    for split, file in ROW_FILES.items():
        if isinstance(getattr(config.data, split), list):
            rows = written["data"][split]
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            if f'"{PLACEHOLDER}":' in lines:
                written["data"][split] = {PLACEHOLDER: "rows that JSON cannot express"}
                continue
            written["data"][split] = file
            is_unknown = (folder / file).exists() and file not in find_own_rows(folder)
            if is_unknown and (folder / file).read_bytes() != lines.encode():
                set_aside(folder, [file])
            write_text(folder / file, lines)
    written = _keep_new_secrets_out(written, _read_written(folder))
    write_text(
        folder / CONFIG,
        yaml.dump(written, Dumper=QuotingDumper, sort_keys=False, allow_unicode=True),
    )


def _read_written(folder: Path) -> dict[str, Any]:
    """Read the settings of the `config.yaml` that a folder has now, by dotted key."""
    with suppress(FileNotFoundError, yaml.YAMLError):
        return dict(flatten(yaml.safe_load((folder / CONFIG).read_bytes())))
    return {}


def find_own_rows(folder: Path) -> list[str]:
    """List the files of rows that `write_config` wrote. It names any other by its full path."""
    written = _read_written(folder)
    return [file for split, file in ROW_FILES.items() if written.get(f"data.{split}") == file]


def refuse_secrets(config: Config) -> None:
    """Refuse a secret among the arguments of a new run, since its config is stored and shared."""

    def refuse(path: tuple[Any, ...], secret: Any) -> Any:
        if not (_is_argument(path) or (path[0] == "method" and len(path) > 1)):
            return secret
        remedy = f"Put it in an environment variable, and write {{env: {_suggest_variable(path)}}}"
        raise UsageError(
            f"{'.'.join(map(str, path))}: this looks like a secret, and run folders get shared. "
            f"{remedy if _is_argument(path) else 'Have the method read it from the environment'} "
            "in its place."
        )

    data = {key: value for key, value in config.data if not isinstance(value, list)}  # less rows
    keys = ("rewards", "evaluation", "callbacks", "method", "environment")
    replace_secrets(plain({key: getattr(config, key) for key in keys} | {"data": data}), refuse)


def _keep_new_secrets_out(written: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """Replace a resumed run's secrets by variables, unless its folder holds them already."""

    def replace(path: tuple[Any, ...], secret: Any) -> Any:
        key, name = ".".join(map(str, path)), _suggest_variable(path)
        if not _is_argument(path) or dict(flatten(secret, key)).items() <= earlier.items():
            return secret
        logger.warning(f"{key} looks like a secret, so config.yaml has {{env: {name}}} there.")
        return {"env": name}

    return replace_secrets(written, replace)


def _is_argument(path: tuple[Any, ...]) -> bool:
    return "args" in path[:-1]


def _suggest_variable(path: tuple[Any, ...]) -> str:
    name = next(part for part in reversed(path) if isinstance(part, str))
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII).upper()


def plain(value: Any, as_key: Callable[[Any], Any] = str) -> Any:
    """Convert a value to what YAML can hold, with placeholders for Python objects."""
    if is_dataset(value):  # it may be far too large to copy
        return {PLACEHOLDER: "a dataset"}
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
    return _import_path(value) or {PLACEHOLDER: getattr(value, "__name__", type(value).__name__)}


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
    return isinstance(value, dict) and PLACEHOLDER in value


def holds_placeholder(entry: dict[str, Any]) -> bool:
    return any(map(is_placeholder, [*entry.values(), *entry.get("args", {}).values()]))


def refuse_placeholders(value: Any, path: tuple[str, ...] = ()) -> None:
    if is_placeholder(value):
        key = ".".join(path)
        raise UsageError(
            f"{key}: this run was given {value[PLACEHOLDER]} as a Python object, which a file "
            f"cannot hold. Set it with --{key}."
        )
    is_list = isinstance(value, list) and (path[:1] != ("data",) or lists_sources(value))
    if isinstance(value, dict) or is_list:
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            refuse_placeholders(item, (*path, str(part)))
