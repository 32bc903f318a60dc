"""Making a config's input paths absolute."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onetrunk.data.sources.names import looks_like_hub_id

# Given a value as written and as an absolute path, whether it is a path at all.
_IsPath = Callable[[str, Path], bool]


def _is_model_path(value: str, path: Path) -> bool:
    return path.is_dir() or value.startswith(".")


def _is_data_path(value: str, path: Path) -> bool:
    return path.exists() or _is_function_path(value, path) or not looks_like_hub_id(value)


def _is_function_path(value: str, _path: Path) -> bool:
    return value.rpartition(":")[0].endswith(".py")


_CALLS = ("rewards.*", "evaluation.metrics.*", "data.train", "data.eval", "data.prepare")
_PATHS: dict[str, _IsPath] = {
    "model.name": _is_model_path,
    "model.tokenizer": _is_model_path,
    "method.critic_from": _is_model_path,
    "distributed.deepspeed_config": lambda *_: True,
    **{f"data.{s}{key}": _is_data_path for s in ("train", "eval") for key in ("", ".name")},
    **{f"{entries}.*.model": _is_model_path for entries in ("rewards", "evaluation.metrics")},
    **{f"{call}{key}": _is_function_path for call in _CALLS for key in (".function", ".args.*")},
    **dict.fromkeys(("rewards.*", "evaluation.metrics.*", "data.prepare"), _is_function_path),
    **dict.fromkeys(("method.name", "callbacks.*", "callbacks.*.callback"), _is_function_path),
    "callbacks.*.args.*": _is_function_path,
}


def anchor_paths(raw: dict[str, Any], base: Path) -> None:
    if isinstance(raw.get("model"), str | os.PathLike):
        raw["model"] = {"name": raw["model"]}
    for key, is_path in _PATHS.items():
        _anchor(raw, key.split("."), is_path, base)


def _anchor(holder: Any, path: list[str], is_path: _IsPath, base: Path) -> None:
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
