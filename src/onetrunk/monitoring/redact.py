"""Settings as they go to a tracker or into a report: without secrets, and by dotted key."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|auth|authorization|credentials?|webhook|proxies|headers"
    r"|apikey)$|[_-]key$|webhook_url$"
)


def without_secrets(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {k: without_secrets(item) for k, item in value.items() if not _names_secret(str(k))}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return without_logins(value) if isinstance(value, str) else value


def without_logins(text: str) -> str:
    return re.sub(r"://[^/ ]*@", "://", text)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting with its dotted key. A list of sections is keyed by position."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _names_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
