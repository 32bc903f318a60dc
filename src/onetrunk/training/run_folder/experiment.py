"""What a run must still be when it is resumed, and how a config or its rows differ from that."""

import inspect
import json
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from onetrunk.config.save import LOGIN_OPTIONS, plain
from onetrunk.config.schema import Config
from onetrunk.core.config_base import Section, read_variables, variable_named_by
from onetrunk.core.files import checksum
from onetrunk.core.user_code import Call, is_reference, name_code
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
from onetrunk.monitoring.redact import HIDDEN, hide_secrets
from onetrunk.sampling.episodes.config import EnvironmentConfig
from onetrunk.scoring.rewards.config import JudgeConfig
from onetrunk.training.text_format import read_chat_template

# Keys that may change on resume.
_FREE = (
    *("memory", "distributed", "data.cache", "rewards.*.device", "evaluation.before_training"),
    "method.teacher.device",
    *(f"run.{key}" for key in ("dir", "steps", "epochs", "eval_every", "max_non_finite_steps")),
    *("run.save_every", "run.keep_checkpoints", "*.trust_remote_code"),
    *(f"model.load_kwargs.{key}" for key in (*LOGIN_OPTIONS, "cache_dir", "local_files_only")),
    *(
        f"{entries}.*.{key}"
        for entries in ("rewards", "evaluation.metrics")
        for key in ("url", "judge", "timeout", "retries", "token_env", "concurrency", "max_tokens")
    ),
    *("sampler", "environment.timeout", "environment.max_broken"),
    *("speed", "trackers", "callbacks", "data.encoding"),  # rows are compared as they are read
)
# Keys that name an input. What counts is its content, so it may move.
_INPUTS = (
    *("model.name", "model.tokenizer", "model.revision", "method.critic_from"),
    "method.teacher.model",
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
        measures: dict[str, list[Any]] = {
            "rewards": config.rewards,
            "evaluation.metrics": config.evaluation.metrics,
        }
        self._models |= {
            f"{key}.{at}.model": {"the name": entry.model}
            for key, entries in measures.items()
            for at, entry in enumerate(entries)
            if isinstance(entry, JudgeConfig)
        }
        self._data = {key: RowDigest(rows) for key, rows in data.items()}
        self._code = locate_code(config)

    def record(self, run: Path = Path()) -> dict[str, Any]:
        return {
            "settings": _settings(self._config),
            "models": self._models,
            "data": {key: digest.record() for key, digest in self._data.items()},
            "code": self._code_seen_from(run),
        }

    def _code_seen_from(self, run: Path) -> dict[str, dict[str, str]]:
        return {
            key: signs | {"from_run": os.path.relpath(signs["place"], run.resolve())}
            if Path(signs["place"]).is_absolute()
            else signs
            for key, signs in self._code.items()
        }

    def differences(self, record: Mapping[str, Any], run: Path = Path()) -> list[str]:
        then = record["settings"]
        then = then | {"data": {"format_version": 1} | then["data"]}  # which did not record itself
        lines = [
            *_changed_settings("", then, self._config),
            *changed_models(record["models"], self._models),
            *_changed_code(record.get("code", {}), self._code_seen_from(run)),
        ]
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


def locate_code(config: Config | Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Find the files of a config's rewards, metrics and method, with their checksums."""
    sections = dict(config)
    named = {"method.name": dict(sections["method"])["name"]}
    metrics = dict(sections.get("evaluation", {})).get("metrics", [])
    for key, entries in (("rewards", sections.get("rewards", [])), ("evaluation.metrics", metrics)):
        for at, entry in enumerate(entries):
            if isinstance(entry, Section | Mapping):
                named[f"{key}.{at}.function"] = dict(entry).get("function")
    environment = dict(sections.get("environment") or {})
    factory = environment.get("factory")
    codes = [
        *environment.get("tools", []),
        *(factory.values() if isinstance(factory, dict) else [factory]),
    ]
    named |= {f"environment's {name_code(code)}": code for code in codes if code}
    return {key: signs for key, code in named.items() if (signs := _locate(code))}


def _locate(code: Any) -> dict[str, str]:
    """Return nothing for code without a home, such as a notebook's or a closure."""
    if is_reference(code):
        where = code.rpartition(":")[0]
        file = Path(where if where.endswith(".py") else f"{where.replace('.', '/')}.py")
        package = where if not where.endswith(".py") and "." in where else None
        if not file.is_file():  # a module that is installed, or a file that has moved since
            return {} if where.endswith(".py") else {"place": where, "module": where}
    else:
        code = getattr(code, "func", code)  # looks through a partial
        home = inspect.getmodule(code) if callable(code) else None
        if "<locals>" in getattr(code, "__qualname__", "") or not getattr(home, "__file__", None):
            return {}
        assert home is not None and home.__file__
        file = Path(home.__file__)
        package = home.__name__ if home.__package__ and home.__name__ != "__main__" else None
    signs = {"place": str(file.resolve())} | ({"module": package} if package else {})
    return signs | ({"xxh3_128": checksum(file)} if file.is_file() else {})


def _changed_code(
    then: Mapping[str, Mapping[str, str]], now: Mapping[str, Mapping[str, str]]
) -> Iterator[str]:
    """Describe code from another file. One that is mended in place or only moved is the same."""
    for key in then:
        if key in now and not then[key].items() & now[key].items():
            yield f"{key}: came from {then[key]['place']}, and now from {now[key]['place']}"


def _entries(key: str, value: Any) -> dict[str, Any] | None:
    """Return what there is to compare inside a section, a dict or a list of sections."""
    if isinstance(value, list) and any(isinstance(item, Section) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Section | dict):
        return None
    entries = dict(value)
    if isinstance(value, Call):  # its file is compared on its own
        entries["function"] = value.default_name
    if isinstance(value, EnvironmentConfig):
        entries["tools"] = list(map(name_code, value.tools))
        entries["factory"] = [
            [name, code and name_code(code)] for name, code in value.factories.items()
        ]
    if isinstance(value, MethodConfig):
        entries["name"] = value.label
    return {str(name): item for name, item in entries.items() if _counts(_join_key(key, name))}


def _counts(key: str) -> bool:
    return not any(fnmatchcase(key, pattern) for pattern in (*_FREE, *_INPUTS))


def _settings(value: Any, key: str = "") -> Any:
    if key.endswith(".args"):
        return hide_secrets(plain(value))
    if (entries := _entries(key, value)) is None:
        return plain(value)
    return {name: _settings(item, _join_key(key, name)) for name, item in entries.items()}


def changed_model_settings(record: Mapping[str, Any], model: ModelConfig) -> Iterator[str]:
    """Describe how the `model` section differs from a checkpoint's, apart from how it loads."""
    then = record["settings"]["model"] | {"load_kwargs": {}}
    return _changed_settings("model", then, model.model_copy(update={"load_kwargs": {}}))


def _changed_args(key: str, then: Any, now: Any) -> Iterator[str]:
    """Compare arguments whose secrets are hidden. A secret may change, or move to a variable."""
    if variable_named_by(now) or now == HIDDEN:
        is_same = variable_named_by(then) or then in (HIDDEN, read_variables(key, now))
    elif isinstance(then, dict) and isinstance(now, dict):
        for name in dict.fromkeys([*then, *now]):
            yield from _changed_args(_join_key(key, name), then.get(name), now.get(name))
        return
    elif variable_named_by(then) or then == HIDDEN:
        is_same = isinstance(now, list) and all(map(variable_named_by, now))
        now = now and HIDDEN  # it stands where a secret stood
    else:
        is_same = then == now
    if not is_same:
        yield f"{key}: was {_format_value(then)}, and is now {_format_value(now)}"


def _changed_settings(key: str, then: Any, value: Any) -> Iterator[str]:
    if key.endswith(".args"):
        yield from _changed_args(key, hide_secrets(then), _settings(value, key))
        return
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
        if _counts(inner):
            yield from _changed_settings(inner, then.get(name, default), entries.get(name))


def _is_another_kind(then: dict[str, Any], value: Any) -> bool:
    return isinstance(value, Section) and bool(then.keys() - type(value).model_fields.keys())


def _join_key(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _format_value(value: Any) -> str:
    return "not set" if value is None else f"{hide_secrets(value)!r:.100}"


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
