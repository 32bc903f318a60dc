"""What a run must still be when it is resumed, and how a config or its rows differ from that."""

import json
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from xxhash import xxh3_64

from onetrunk.config.save import plain
from onetrunk.config.schema import Config
from onetrunk.core.config_base import Section
from onetrunk.core.user_code import Call
from onetrunk.data.columns.table import Rows
from onetrunk.methods.base import MethodConfig
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading import hub
from onetrunk.model.loading.identity import (
    COMMIT,
    Identity,
    ModelFiles,
    differing,
    identity_of_object,
)
from onetrunk.training.text_format import read_chat_template

# Keys that may change on resume.
_FREE = (
    *("memory", "distributed", "data.cache", "rewards.*.device", "evaluation.before_training"),
    *(f"run.{key}" for key in ("dir", "steps", "epochs", "eval_every", "max_non_finite_steps")),
    *("run.save_every", "run.keep_checkpoints", "*.trust_remote_code"),
    *(f"model.load_kwargs.{key}" for key in ("token", "cache_dir", "local_files_only")),
    *(f"rewards.*.{key}" for key in ("url", "timeout", "retries", "token_env")),
    *("speed", "trackers", "callbacks"),
)
# Keys that name an input. What counts is its content, so it may move.
_INPUTS = (
    *("model.name", "model.tokenizer", "model.revision", "method.critic_from"),
    *(
        "data.train",
        "data.eval",
        "data.prepare",
        "data.encoding",
        "data.chat_template",
        "rewards.*.model",
        "evaluation.metrics.*.model",
    ),
)
_MOST_SHOWN = 20

_MOST_BLOCKS = 256


class Experiment:
    def __init__(self, config: Config, data: Mapping[str, Rows]) -> None:
        """Take `config` resolved, so that a changed default or device shows as a difference."""
        self._config = config
        self._models = {k: identity_of(k, m, config.model) for k, m in config.models().items()}
        if (name := config.data.chat_template) is not None:
            digest = xxh3_64(json.dumps(read_chat_template(name)[0]).encode()).hexdigest()
            self._models["data.chat_template"] = {"the chat template": digest}
        self._data = {key: RowDigest(rows) for key, rows in data.items()}

    def record(self) -> dict[str, Any]:
        data = {key: digest.record() for key, digest in self._data.items()}
        return {"settings": _settings(self._config), "models": self._models, "data": data}

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        then = record["settings"]
        then = then | {"data": {"format_version": 1} | then["data"]}  # which did not record itself
        settings = _changed_settings("", then, self._config)
        lines = [*settings, *changed_models(record["models"], self._models)]
        for key in dict.fromkeys([*record["data"], *self._data]):
            if key not in record["data"] or key not in self._data:
                what = "added" if key in self._data else "removed"
                lines.append(f"{key}: held-out rows were {what}")
            elif change := self._data[key].change_from(record["data"][key]):
                lines.append(f"{key}: {change}")
        rest = len(lines) - _MOST_SHOWN
        return lines if rest <= 0 else [*lines[:_MOST_SHOWN], f"and {rest} more"]


def identity_of(key: str, named: Any, model: ModelConfig) -> Identity:
    """Identify the model or tokenizer that one of `Config.models` names."""
    if not isinstance(named, str):
        return identity_of_object(named)
    with hub.loading(key, hub.model_folder(named)):
        if key == "model.name":
            files = ModelFiles(named, model.revision, model.load_kwargs)
            return files.identity(weights=not model.random_init)
        if key == "model.tokenizer":
            return ModelFiles(named, None, model.load_kwargs | {"subfolder": ""}).tokenizer()
        return ModelFiles(named).identity()


def changed_models(then: Mapping[str, Identity], now: Mapping[str, Identity]) -> Iterator[str]:
    for key in dict.fromkeys([*then, *now]):
        if key not in then or key not in now:
            yield f"{key}: was {'set' if key in then else 'not set'}"
            continue
        parts = differing(then[key], now[key])
        if "the weights" in parts and "the weights" in then[key]:
            yield f"{key}: is not the object that the run began with, as it was then. Load it anew"
        elif parts:
            origin = f" from the hub's commit {then[key][COMMIT]}" if COMMIT in then[key] else ""
            yield f"{key}: is another model, which differs in {', '.join(parts[:5])}{origin}"


def _entries(key: str, value: Any) -> dict[str, Any] | None:
    """Return what there is to compare inside a section, a dict or a list of sections."""
    if isinstance(value, list) and any(isinstance(item, Section) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Section | dict):
        return None
    entries = dict(value)
    if isinstance(value, Call):  # its code may change: it may be why the run stopped
        entries["function"] = value.default_name
    if isinstance(value, MethodConfig):
        entries["name"] = value.label
    return {
        str(name): item
        for name, item in entries.items()
        if not any(fnmatchcase(_join_key(key, name), pattern) for pattern in (*_FREE, *_INPUTS))
    }


def _settings(value: Any, key: str = "") -> Any:
    if (entries := _entries(key, value)) is None:
        return plain(value)
    return {name: _settings(item, _join_key(key, name)) for name, item in entries.items()}


def _changed_settings(key: str, then: Any, value: Any) -> Iterator[str]:
    entries = _entries(key, value)
    if entries is None or not isinstance(then, dict) or _is_another_kind(then, value):
        if (now := _settings(value, key)) != then:
            yield f"{key}: was {_format_value(then)}, and is now {_format_value(now)}"
        return
    fields = type(value).model_fields if isinstance(value, Section) else {}
    for name in dict.fromkeys([*then, *entries]):
        inner = _join_key(key, name)
        # A key that a later version added is no difference while it has its default.
        default = _settings(fields[name].default, inner) if name in fields else None
        yield from _changed_settings(inner, then.get(name, default), entries.get(name))


def _is_another_kind(then: dict[str, Any], value: Any) -> bool:
    return isinstance(value, Section) and bool(then.keys() - type(value).model_fields.keys())


def _join_key(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _format_value(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.100}"


class RowDigest:
    """Checksums of blocks of rows as they were read, so that other line ends are no change."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._block = 1 << ((len(rows) - 1) // _MOST_BLOCKS).bit_length()
        self._sums = []
        items = rows.as_given()
        for _ in range(0, len(rows), self._block):
            digest = xxh3_64()
            for item in islice(items, self._block):
                digest.update(f"{_as_text(item)}\n".encode())
            self._sums.append(digest.hexdigest())

    def record(self) -> dict[str, Any]:
        return {"rows": len(self._rows), "block": self._block, "xxh3_64": " ".join(self._sums)}

    def change_from(self, record: Mapping[str, Any]) -> str | None:
        if record == self.record():
            return None
        rows, block = self._rows, self._block
        parts = []
        if record["rows"] != len(rows):
            parts.append(f"had {record['rows']:,} rows, and has {len(rows):,}")
        pairs = zip(record["xxh3_64"].split(), self._sums, strict=False)
        first = next((at for at, (then, now) in enumerate(pairs) if then != now), None)
        if first is not None and record["block"] == block:
            where = "at" if block == 1 else f"in the {block:,} rows from"
            parts.append(f"first differs {where} {rows.place(first * block)}")
        return "; ".join(parts)


def _as_text(item: Any) -> str:
    try:
        return _SORTING.encode(item)
    except TypeError:  # keys of several types have no order
        return json.dumps(item, default=_stand_in, skipkeys=True)


def _stand_in(value: Any) -> Any:
    """Replace a value that JSON lacks by one that is the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(item, default=_stand_in) for item in value)
    return type(value).__name__ if " at 0x" in str(value) else str(value)


_SORTING = json.JSONEncoder(default=_stand_in, sort_keys=True)
