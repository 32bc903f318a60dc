"""From a request's JSON to checked samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onetrunk.core.errors import UsageError, suggest
from onetrunk.data.columns.chats import as_chat
from onetrunk.data.columns.table import references_of
from onetrunk.data.sources.limits import ROW
from onetrunk.data.sources.record import Row

_KEYS = ("prompt", "completion", "columns")


class Sample(NamedTuple):
    row: Row
    completion: str


def samples_of(request: Any, columns: Sequence[str]) -> list[Sample]:
    """`columns` are those that the model reads."""
    items = request.get("samples") if isinstance(request, dict) else None
    if not isinstance(items, list):
        raise UsageError("The body should be an object with a list of 'samples'.")
    if unknown := request.keys() - {"samples"}:
        raise UsageError(f"Unknown key {min(unknown)!r:.60}. The body has only 'samples'.")
    samples = []
    for index, item in enumerate(items):
        try:
            samples.append(_sample(item, columns))
        except UsageError as error:
            raise UsageError(f"samples.{index}: {error}") from None
    return samples


def _sample(item: Any, columns: Sequence[str]) -> Sample:
    ROW.check(item)
    if not isinstance(item, dict):
        raise UsageError("should be an object with a 'prompt' and a 'completion'.")
    if unknown := item.keys() - _KEYS:
        raise UsageError(f"unknown key {min(unknown)!r:.60}. {suggest(min(unknown)[:60], _KEYS)}")
    prompt, completion, given = item.get("prompt"), item.get("completion"), item.get("columns", {})
    if not isinstance(prompt, str):
        prompt = as_chat("'prompt'", prompt, or_text=True)
    if not isinstance(completion, str):
        raise UsageError(f"'completion' should be text; found {completion!r:.60}.")
    if not isinstance(given, dict):
        raise UsageError(f"'columns' should be an object; found {given!r:.60}.")
    for name in columns:
        if given.get(name) is None:
            raise UsageError(f"the model reads the column {name!r}. Give it a value in 'columns'.")
    row = {name: given[name] for name in columns} | {"prompt": prompt}
    if "references" in columns and not any(text.strip() for text in references_of(row)):
        raise UsageError("'references' should hold a text.")
    return Sample(row, completion)
