"""`--key.sub VALUE` on the command line."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

from onetrunk.config.keys import keys_under, takes_list, takes_text, types_at
from onetrunk.config.yaml_loader import parse_yaml
from onetrunk.core.errors import UsageError
from onetrunk.core.user_code import function_entry
from onetrunk.data.sources.limits import CONFIG


def apply_overrides(raw: dict[str, Any], arguments: Sequence[str]) -> None:
    """Set the one key that each flag names, and leave that key's siblings alone."""
    for key, text in _split_flags(arguments):
        path = key.split(".")
        if "load_kwargs" not in path:
            path = [part.replace("-", "_") for part in path]
        if len(path) > CONFIG.depth:
            raise UsageError(f"--{key:.40}: {CONFIG.too_deep}")
        set_key(raw, path, _parse_value(key, path, text))


def set_key(raw: dict[str, Any], path: list[str], value: Any) -> None:
    """Set the value at a path, making the sections on the way."""
    holder: Any = raw
    for depth, part in enumerate(path):
        slot = _find_slot(holder, part, ".".join(path))
        if depth == len(path) - 1:
            holder[slot] = value
        elif isinstance(holder, dict) and holder.get(slot) is None:
            holder[slot] = [] if path[depth + 1].isdecimal() else {}
        elif isinstance(holder[slot], dict | list):
            holder[slot] = copy(holder[slot])  # it may be the caller's own rows
        else:
            holder[slot] = _as_section(path[: depth + 1], holder[slot])
        holder = holder[slot]


def _as_section(path: list[str], entry: Any) -> Any:
    """Write out an entry that is given by its name alone, so that it can take more keys."""
    match path:
        case ["rewards", _] if isinstance(entry, str) and "://" in entry:
            return {"url": entry}
        case ["rewards", _] | ["evaluation", "metrics", _]:
            entry = function_entry(entry)
            return {"metric": entry} if isinstance(entry, str) else entry
        case ["data", "prepare"]:
            return function_entry(entry)
        case ["method", "teacher"]:
            return {"model": entry}
        case ["callbacks", _]:
            return {"callback": entry}
        case ["trackers", _]:
            return {"name": entry}
    return entry


def _split_flags(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("--"):
            raise UsageError(f"Unexpected {argument!r}. Set a key as --section.key VALUE.")
        key, equals, joined = argument[2:].partition("=")
        text = joined if equals else next(remaining, None)
        if text is None or (not equals and text.startswith("--") and text[2:3].isalpha()):
            raise UsageError(f"--{key} needs a value. Set a key as --section.key VALUE.")
        yield key, text


def _find_slot(holder: Any, part: str, key: str) -> str | int:
    if isinstance(holder, dict):
        return part
    if not isinstance(holder, list):
        raise UsageError(f"--{key}: the value before {part!r} is {holder!r}, which has no keys.")
    if not part.isdecimal() or int(part) > len(holder):
        raise UsageError(
            f"--{key}: the config's list has {len(holder)} entries, so {part!r} is no index into "
            "it. Set the whole list, as in [a, b]."
        )
    if int(part) == len(holder):
        holder.append({})
    return int(part)


def _parse_value(key: str, path: list[str], text: str) -> Any:
    """Parse a flag's value as YAML. A text key gets it as typed, so that `007` survives."""
    types = types_at(path)
    is_list = takes_list(types) and text.startswith("[")
    is_list |= key in ("data.train", "data.eval") and text.startswith("[") and text.endswith("]")
    is_section = keys_under(path) and text.startswith("{")
    is_null = text == "null" and not path[-1].isdecimal()  # an entry of a list cannot be cleared
    if takes_text(types) and not (is_list or is_section or is_null):
        return text
    return parse_yaml(f"--{key}", text, path)
