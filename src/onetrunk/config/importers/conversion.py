"""Reading another library's config without losing a key, and marking what the user must add."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, NoReturn, TypeVar

from onetrunk.core.errors import UsageError, suggest

MARK = "fill_in"

Default = TypeVar("Default")


@dataclass(frozen=True)
class Conversion:
    sections: dict[str, Any]
    changes: list[str]  # keys whose effect is now another, or is lost
    needless: list[str]  # keys that are left out at no loss

    @property
    def notes(self) -> list[str]:
        return [*self.changes, *self.needless]


def mark_place(what: str) -> dict[str, str]:
    return {MARK: what}


def find_marked_places(sections: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    data, rewards = sections.get("data"), sections.get("rewards")
    places = [("data.train", data.get("train"))] if isinstance(data, dict) else []
    if isinstance(rewards, list):
        places += [(f"rewards.{at}", entry) for at, entry in enumerate(rewards)]
    return ((key, place) for key, place in places if isinstance(place, dict) and MARK in place)


def explain_mark(key: str, place: dict[str, Any]) -> str:
    if key == "data.train":
        remedy = "Put a file or a hub id there, or pass --data.train FILE"
    else:
        remedy = f"Put `function: FILE.py:NAME` there, or pass --{key}.function FILE.py:NAME"
    return f"{key}: this place is marked {MARK}, for {place[MARK]}. {remedy}."


def settle_marks(sections: dict[str, Any]) -> None:
    """Remove the marks of filled places, and refuse the config if any place is still open.

    A flag such as `--rewards.0.model` fills a place by setting a key beside its mark.
    """
    requests = []
    for key, place in find_marked_places(sections):
        if place.keys() & {"function", "model", "metric", "url"} or (
            key == "data.train" and "name" in place
        ):
            del place[MARK]
        else:
            requests.append(explain_mark(key, place))
    if requests:
        raise UsageError("\n".join(requests))


def tidy(value: float) -> float:
    """Round off the noise of binary fractions, so that 0.1 x 48 is written as 4.8."""
    return float(f"{value:.10g}")


def drop_empty(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, {}, [])}


class Keys:
    """A section that knows which of its keys were read. A null counts as an absent key."""

    def __init__(self, values: Any, path: str = "", parent: "Keys | None" = None) -> None:
        if not isinstance(values, Mapping):
            raise UsageError(f"{path}: should be a section with keys, but is {values!r:.60}.")
        self._values = dict(values)
        self._path = path
        self._read: set[str] = set()
        self._children: dict[str, Keys] = {}
        self._changes: list[str] = parent._changes if parent else []
        self._needless: list[str] = parent._needless if parent else []
        self._leftover_reason = "onetrunk has no such setting"

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def key(self, name: str) -> str:
        return ".".join(str(part) for part in (self._path, name) if part != "")

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                self.refuse(name, "this key is required")

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise UsageError(f"{self.key(name)}: {problem}{'.' * (problem[-1] not in '.?')}")

    def peek(self, name: str) -> Any:
        """Return the value without counting it as read."""
        return self._values.get(name)

    def replace(self, name: str, value: Any) -> None:
        self._values[name] = value

    def value(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return self._values[name] if name in self else default

    def section(self, name: str) -> "Keys":
        if name not in self._children:
            self._children[name] = Keys(self.value(name, {}), self.key(name), self)
        return self._children[name]

    def sections(self, name: str) -> list["Keys"]:
        entries = self.value(name, [])
        if not isinstance(entries, list | tuple):
            self._refuse_type(name, "a list")
        found = {f"{name}.{at}": entry for at, entry in enumerate(entries)}
        self._children |= {at: Keys(entry, self.key(at), self) for at, entry in found.items()}
        return [self._children[at] for at in found]

    def number(self, name: str, default: Default) -> float | Default:
        value = self.value(name)
        if value is None or value == "None":  # Python's word, as people type it in YAML
            return default
        try:
            # PyYAML, with which a script may have read its config, takes 1e-5 for text.
            number = float(value) if isinstance(value, str | Real) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if isinstance(value, bool) or not math.isfinite(number):
            self._refuse_type(name, "a number")
        return number

    def count(self, name: str, default: Default, least: int = 1) -> int | Default:
        number = self.number(name, None)
        if number is None:
            return default
        if not number.is_integer() or number < least:
            self._refuse_type(name, f"a whole number of at least {least}")
        return int(number)

    def text(self, name: str, default: Default) -> str | Default:
        if name in self and not isinstance(self.peek(name), str):
            self._refuse_type(name, "text")
        return self.value(name, default)

    def switch(self, name: str, default: bool) -> bool:
        if self.value(name, default) not in (True, False):
            self._refuse_type(name, "true or false")
        return bool(self.value(name, default))

    def choice(self, name: str, choices: Mapping[str, Default], default: str) -> Default:
        word = self.text(name, default)
        if word.lower() not in choices:
            self.refuse(name, f"{word!r} is not supported. {suggest(word.lower(), choices)}")
        return choices[word.lower()]

    def note(self, name: str, change: str) -> None:
        self._read.add(name)
        self._changes.append(f"{self.key(name)}: {change}.")

    def lost(self, name: str, reason: str) -> None:
        self._read.add(name)
        if self._says_something(name):
            self.note(name, f"left out, as {reason}")

    def needless(self, name: str, reason: str) -> None:
        self._read.add(name)
        if self._says_something(name):
            self._needless.append(f"{self.key(name)}: not needed, as {reason}.")

    def leave_out(self, name: str, reason: str, is_loss: bool) -> None:
        (self.lost if is_loss else self.needless)(name, reason)

    def lose_the_rest(self, reason: str) -> None:
        """Set the reason that is given for the keys that nothing reads."""
        self._leftover_reason = reason

    def conversion(self, sections: dict[str, Any]) -> Conversion:
        self._note_leftovers()
        return Conversion(sections, self._changes, self._needless)

    def _note_leftovers(self) -> None:
        for name, value in self._values.items():
            if name not in self._read:
                for key in _leaves(name, value):
                    self.note(key, f"left out, as {self._leftover_reason}")
        for child in self._children.values():
            child._note_leftovers()

    def _says_something(self, name: str) -> bool:
        return self.peek(name) not in (None, {}, [], ())

    def _refuse_type(self, name: str, kind: str) -> NoReturn:
        self.refuse(name, f"should be {kind}, but is {self.peek(name)!r:.60}")


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from _leaves(f"{key}.{name}", item)
    else:
        yield key
