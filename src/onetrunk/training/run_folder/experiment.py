"""What a run must still be when it is resumed, and how a config differs from that."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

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
from onetrunk.training.run_folder.row_digest import RowDigest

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
    *("data.train", "data.eval", "data.prepare", "rewards.*.model", "evaluation.metrics.*.model"),
)
_MOST_SHOWN = 20


class Experiment:
    def __init__(self, config: Config, data: Mapping[str, Rows]) -> None:
        """`config` is resolved, so that a changed default or device shows as a difference."""
        self._config = config
        self._models = {k: identity_of(k, m, config.model) for k, m in config.models().items()}
        self._data = {key: RowDigest(rows) for key, rows in data.items()}

    def record(self) -> dict[str, Any]:
        data = {key: digest.record() for key, digest in self._data.items()}
        return {"settings": _settings(self._config), "models": self._models, "data": data}

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        settings = _changed_settings("", record["settings"], self._config)
        lines = [*settings, *changed_models(record["models"], self._models)]
        for key in dict.fromkeys([*record["data"], *self._data]):
            if key not in record["data"] or key not in self._data:
                lines.append(
                    f"{key}: held-out rows were {'added' if key in self._data else 'removed'}"
                )
            elif change := self._data[key].change_from(record["data"][key]):
                lines.append(f"{key}: {change}")
        rest = len(lines) - _MOST_SHOWN
        return lines if rest <= 0 else [*lines[:_MOST_SHOWN], f"and {rest} more"]


def identity_of(key: str, named: Any, model: ModelConfig) -> Identity:
    """Of what one of `Config.models` names. The `model` section says how its own two load."""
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
        elif (
            "the weights" in (parts := differing(then[key], now[key]))
            and "the weights" in then[key]
        ):
            yield f"{key}: is not the object that the run began with, as it was then. Load it anew"
        elif parts:
            origin = f" from the hub's commit {then[key][COMMIT]}" if COMMIT in then[key] else ""
            yield f"{key}: is another model, which differs in {', '.join(parts[:5])}{origin}"


def _entries(key: str, value: Any) -> dict[str, Any] | None:
    """What there is to compare inside a section, a dict or a list of sections."""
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
        if not any(fnmatchcase(_joined(key, name), pattern) for pattern in (*_FREE, *_INPUTS))
    }


def _settings(value: Any, key: str = "") -> Any:
    if (entries := _entries(key, value)) is None:
        return plain(value)
    return {name: _settings(item, _joined(key, name)) for name, item in entries.items()}


def _changed_settings(key: str, then: Any, value: Any) -> Iterator[str]:
    entries = _entries(key, value)
    if entries is None or not isinstance(then, dict) or _is_another_kind(then, value):
        if (now := _settings(value, key)) != then:
            yield f"{key}: was {_shown(then)}, and is now {_shown(now)}"
        return
    fields = type(value).model_fields if isinstance(value, Section) else {}
    for name in dict.fromkeys([*then, *entries]):
        inner = _joined(key, name)
        # A key that a later version added is no difference while it has its default.
        default = _settings(fields[name].default, inner) if name in fields else None
        yield from _changed_settings(inner, then.get(name, default), entries.get(name))


def _is_another_kind(then: dict[str, Any], value: Any) -> bool:
    return isinstance(value, Section) and bool(then.keys() - type(value).model_fields.keys())


def _joined(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value!r:.100}"
