"""What a run folder's config would run or contact, and whether this user has agreed to that.

The record is kept with the user, since anything in a folder could come with it from elsewhere.
"""

import json
import os
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.core.files import MARKER, shorten
from onetrunk.monitoring.redact import hide_secrets

_TARGETS = ("function", "callback", "url")
_MEASURES = ("rewards.", "evaluation.metrics.")  # elsewhere, `judge` may be a column
_SOURCES = ("data.train", "data.eval")
# Places in which a bare text with a colon is code, or an address.
_BARE = ("rewards", "evaluation.metrics", "callbacks", "data.prepare", "method.name", *_SOURCES)


class Action(NamedTuple):
    key: str
    target: Any  # the code or the address
    details: Any = None


def find_actions(value: Any, key: str = "") -> Iterator[Action]:
    """Yield each setting that runs code, or that sends texts or a login somewhere."""
    if key.partition(".")[0] == "trackers" and "." in key:
        entry = value if isinstance(value, Mapping) else {"name": value}
        if entry.get("name") != "tensorboard":
            yield Action(key, entry.get("uri") or entry.get("name"), entry.get("entity"))
    elif key == "model.load_kwargs" and isinstance(value, Mapping):
        yield from (Action(f"{key}.{k}", k, v) for k, v in value.items() if is_risky_option(k, v))
    elif key == "environment" and isinstance(value, Mapping):
        tools, factory = value.get("tools"), value.get("factory")
        for name, named in (("tools", tools), ("factory", factory)):
            entries = named.values() if isinstance(named, Mapping) else named
            for code in [entries] if isinstance(entries, str) else entries or ():
                yield Action(f"{key}.{name}", code, value.get("args") or {})
    elif key in ("sampler.python", "sampler.flags") and value:
        yield Action(key, value)
    elif isinstance(value, Mapping):
        for name in (*_TARGETS, "judge") if key.startswith(_MEASURES) else _TARGETS:
            if isinstance(value.get(name), str):
                details = [value.get("args") or {}, value.get("token_env")]
                yield Action(f"{key}.{name}", value[name], details)
        if value.get("trust_remote_code"):
            yield Action(f"{key}.trust_remote_code", value.get("model"))
        for name, item in value.items():
            if name != "args":
                yield from find_actions(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for at, item in enumerate(value):
            yield from find_actions(item, f"{key}.{at}")
    elif isinstance(value, str):
        place = key.rstrip(".0123456789")
        if place in _BARE and (".py:" if place in _SOURCES else ":") in value:
            yield Action(key, value)


def is_risky_option(name: Any, value: Any) -> bool:
    """Tell whether this one of `load_kwargs` runs code, or redirects the hub's token."""
    is_hub_kernel = str(name).endswith("_implementation") and "/" in str(value)
    return is_hub_kernel or (name in ("trust_remote_code", "proxies") and bool(value))


def require_trust(run: Path, stored: Mapping[str, Any], used: Mapping[str, Any]) -> None:
    """Refuse the actions of a run's `stored` config that are still among the settings `used`."""
    targets = [_normalise(action.target) for action in find_actions(used)]
    if new := [
        action
        for action in find_actions(stored)
        if _normalise(action.target) in targets and not _record_of(run, action).exists()
    ]:
        raise UsageError(
            f"The config of {shorten(run)} would run code or contact servers, and this account "
            f"has no record of having trained it so:{describe_actions(new)}\n"
            f"If it is yours, or you have read and trust it, run: onetrunk trust {shorten(run)}"
        )


def _normalise(target: Any) -> str:
    return str(target).rstrip("/")  # as validation does to an address


def describe_actions(actions: list[Action]) -> str:
    return "".join(f"\n  {action.key}: {hide_secrets(action.target)!r}" for action in actions)


def grant_trust(run: Path, stored: Mapping[str, Any]) -> list[Action]:
    for action in (actions := list(find_actions(stored))):
        (record := _record_of(run, action)).parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return actions


def identify_run(run: Path) -> str:
    """Return the id that moves with a run. One of the first release is known by its place."""
    try:
        return str(json.loads((run / MARKER).read_bytes())["id"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return sha256(os.fsencode(run.resolve())).hexdigest()[:32]


def _record_of(run: Path, action: Action) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (never raises)
    text = repr((identify_run(run), action.target, action.details))
    return Path(state, "onetrunk", "trusted", sha256(text.encode()).hexdigest())
