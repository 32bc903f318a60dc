"""Text with `{named}` places."""

from collections.abc import Mapping
from string import Formatter

_REMEDY = "write a place as {name}, and a literal brace as {{ or }}"


def _normalise_name(name: str) -> str:
    """Fold the case of the two standard names.

    Taken for an ordinary column, `{Completion}` would put the answer into the prompt.
    """
    usual = name.strip().lower()
    return usual if usual in ("prompt", "completion") else name


def split_at_places(text: str) -> list[tuple[str, str | None]]:
    """Split a text into literal parts, each with the name of the place that follows it, if any."""
    try:
        parsed = list(Formatter().parse(text))
    except ValueError as error:
        raise ValueError(f"has an unmatched brace: {_REMEDY}") from error
    if any(name == "" or spec or conversion for _, name, spec, conversion in parsed):
        raise ValueError(f"has a place that is not a plain name: {_REMEDY}")
    return [(literal, name and _normalise_name(name)) for literal, name, _, _ in parsed]


class Template:
    """A prompt, and optionally `{completion}` with whatever follows it."""

    def __init__(self, text: str) -> None:
        parsed = split_at_places(text)
        names = [name for _, name in parsed if name]
        if not names:
            raise ValueError(f"has no place for the data: {_REMEDY}")
        if "completion" in names[:-1]:
            raise ValueError("should have {completion} once, as its last place")
        self.places_completion = "completion" in names
        self.fields = [name for name in dict.fromkeys(names) if name != "completion"]

        literals = [""]
        for literal, name in parsed:
            literals[-1] += literal
            literals += [""] if name else []
        self.closing = literals.pop() if self.places_completion else ""
        # Tokenizers join a space to the word after it, so it belongs to the completion.
        self._cue = literals[-1].rstrip(" ") if self.places_completion else literals[-1]
        self._gap = literals.pop()[len(self._cue) :]
        self._parts = list(zip(literals, names, strict=False))

    def prompt(self, values: Mapping[str, str]) -> str:
        return "".join(literal + values[name] for literal, name in self._parts) + self._cue

    def continuation(self, completion: str) -> str:
        """Return the text after the prompt. A space in the template replaces the completion's."""
        return (self._gap + completion.lstrip() if self._gap else completion) + self.closing
