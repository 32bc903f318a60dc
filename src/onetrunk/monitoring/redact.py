"""Recognising secrets in settings, and keeping them out of files, trackers and messages."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onetrunk.core.config_base import variable_named_by

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|pwd|passphrase|auth|authorization|credential|cookie|apikey"
    r"|webhook(_url)?|(api|access|secret|private|subscription|license)_key"
    r"|(api|access|auth|bearer|refresh|session|bot|hf|hub)_token)s?$"
)
# These also name columns and words, as in `answer_key` and `eos_token`, so the value decides.
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token)s?$")
_WORD = re.compile(r"[A-Z]?[a-z]{,24}([A-Z][a-z]{2,12})*[A-Z]?\d{,2}")
_NAME = re.compile(r"[^\W\d]{,24}|.{,4}")
_CALLS_ITSELF_SECRET = re.compile(r"secret|-(key|token)")
_KEY_LIKE = re.compile(r"[\w.+/=:~-]+", re.ASCII)
_NEVER_SHOWN = re.compile(r"(^|_)(token|headers|proxies)$|_key$")
_FILE = re.compile(r"\S*\.(json|ya?ml|txt|pem|env)")
_PARAMETER = r"(?i:[\w-]*(key|token|secret|password|pwd|auth|sig|signature|credential))"
_IN_TEXT = re.compile(
    rf"(?<=://)[^/\s]*:(?!\d+/)\S*@|(?:(?<=http://)|(?<=https://))[^/\s]+@"
    rf"|(?<=[?&;]){_PARAMETER}=[^&;\s]+|\b(?i:password)=\S+"
    r"|(?<=hooks\.slack\.com/)\S+|(?<=/api/webhooks/)\S+"
    r"|\b(Bearer |sk-|hf_(?=[^\W_]{12})|gsk_|gh[pos]_|xox[abp]-|AKIA|AIza)"
    r"(?=[a-z_-]*[A-Z\d])[\w.-]{16,}"
)


def is_secret(name: Any, value: Any) -> bool:
    """Tell whether a setting is a secret or a list of secrets, by its name and its value."""
    words = _snake_case(name)
    if isinstance(value, list | tuple):
        return any(is_secret(name, item) for item in value)
    if _SECRET_NAME.search(words) and not variable_named_by(value):
        if isinstance(value, Mapping):
            return any(is_secret(name, item) for item in value.values())
        is_text = isinstance(value, str) and value != "" and not _FILE.fullmatch(value)
        return is_text or (type(value) is int and "pass" in words)
    if not isinstance(value, str):
        return False
    is_key = _DOUBTFUL_NAME.search(words) and _KEY_LIKE.fullmatch(value)
    return bool((is_key and not _is_wording(value)) or _IN_TEXT.search(value))


def _is_wording(value: str) -> bool:
    """Tell a column's name or a marker, such as `gold-answer` or `Answer:`, from a random text."""
    are_words = all(map(_WORD.fullmatch, re.split(r"[_./:=-]", value)))
    return bool(_NAME.fullmatch(value) or (are_words and not _CALLS_ITSELF_SECRET.search(value)))


def _snake_case(name: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower()


def replace_secrets(
    value: Any, replace: Callable[[tuple[Any, ...], Any], Any], path: tuple[Any, ...] = ()
) -> Any:
    """Copy settings, with `replace(path, secret)` in place of each secret."""
    if is_secret(path[-1] if path else "", value):
        return replace(path, value)
    if isinstance(value, Mapping):
        return {k: replace_secrets(item, replace, (*path, k)) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_secrets(item, replace, (*path, at)) for at, item in enumerate(value)]
    return value


def hide_secrets(value: Any) -> Any:
    return replace_secrets(value, lambda *_: HIDDEN)


def without_secrets(value: Any) -> Any:
    """Leave the secrets out of settings, but keep the rest of an address that holds one."""
    if isinstance(value, Mapping):
        kept = {k: without_secrets(v) for k, v in value.items()}
        return {
            key: item
            for key, item in kept.items()
            if not (is_secret(key, item) or _NEVER_SHOWN.search(_snake_case(key)))
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    return without_logins(value) if isinstance(value, str) else value


def without_logins(text: str) -> str:
    return _IN_TEXT.sub("", text)


def flatten(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting with its dotted key. A list of sections is keyed by position."""
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
