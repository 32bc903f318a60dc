"""What is left out of settings before they go to a tracker or into a report."""

import re
from collections.abc import Mapping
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


def _names_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))
