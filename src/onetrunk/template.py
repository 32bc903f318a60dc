"""Text with `{named}` places."""

from collections.abc import Mapping
from string import Formatter

_REMEDY = "write a place as {name}, and a literal brace as {{ or }}"


class Template:
    def __init__(self, text: str) -> None:
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise ValueError(f"has an unmatched brace: {_REMEDY}") from error
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError(f"has a place that is not a plain name: {_REMEDY}")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = list(dict.fromkeys(name for _, name in self._parts if name))
        if not self.fields:
            raise ValueError(f"has no place for the data: {_REMEDY}")

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + (values[name] if name else "") for literal, name in self._parts)
