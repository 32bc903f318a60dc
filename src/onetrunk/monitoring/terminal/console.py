"""Printing text that came from a model or from data."""

from rich.console import Console

_CHARACTERS_SHOWN = 300


def plain_console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def print_line(console: Console, text: str, style: str | None = None) -> None:
    printable = text.encode(console.encoding, "replace").decode(console.encoding)
    console.print(printable, style=style, soft_wrap=True)


def harmless(text: str) -> str:
    """Model output may hold control characters, which a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)


def one_line(text: str) -> str:
    text = " ".join(harmless(text).split())
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."
