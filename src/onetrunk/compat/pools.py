"""The rows of RL4LMs' data pools, made of those of the hub's sets.

All but `dummy_pool` are for `data.prepare`. They leave alone a row that has a `prompt`, or that
lacks the set's own column, so that a user's rows can take the place of the set.
"""

import json
from collections.abc import Callable, Mapping
from functools import wraps
from hashlib import sha256
from itertools import accumulate
from typing import Any, TypeVar, cast

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.names import Row, as_text, as_texts

__all__ = [
    "cnn_daily_mail",
    "commongen",
    "daily_dialog",
    "dummy_pool",
    "imdb",
    "imdb_seq2seq",
    "narrative_qa",
    "totto",
]

_Prepare = TypeVar("_Prepare", bound=Callable[..., Any])

_END_OF_TURN = "<EOU>"


def _for_rows_with(column: str) -> Callable[[_Prepare], _Prepare]:
    def decorate(prepare: _Prepare) -> _Prepare:
        @wraps(prepare)
        def guarded(row: Any, **args: Any) -> Any:
            is_raw = isinstance(row, Mapping) and column in row and "prompt" not in row
            return prepare(row, **args) if is_raw else row

        return cast(_Prepare, guarded)

    return decorate


def dummy_pool(prompt: str, count: int) -> dict[str, list[Row]]:
    """Return `count` copies of the prompt, for training and for validation."""
    return {split: [{"prompt": prompt}] * count for split in ("train", "validation")}


@_for_rows_with("text")
def imdb(row: Row, words: int | None = None) -> Row:
    """Split a review into a prompt, its first half, and the rest or so many `words` of it."""
    text = as_text("text", row["text"])
    parts = text.strip().split(" ")
    half = max(len(parts) // 2, 1)
    others = {name: value for name, value in row.items() if name != "text"}
    completion = "".join(f" {word}" for word in parts[half:][:words])
    return {"completion": completion, "references": [text], **others} | {
        "prompt": " ".join(parts[:half])
    }


@_for_rows_with("text")
def imdb_seq2seq(row: Row, share: float = 1.0, words: int | None = None) -> Row | None:
    """Split a review in half, if its hash puts it in the `share` that is kept."""
    label = str(row.get("label", 1)).strip()
    if label not in ("0", "1"):
        raise UsageError(f"'label' should be 1 for a positive review or else 0; found {label!r}.")
    text = as_text("text", row["text"])
    place = int.from_bytes(sha256(text.encode(errors="replace")).digest()[:4], "big") / 2**32
    if label == "0" or place >= share:
        return None
    rest = imdb(row)["completion"].strip()
    return imdb(row, words=words) | {"references": [rest], "reference": text}


@_for_rows_with("article")
def cnn_daily_mail(row: Row, words: int) -> Row:
    return {**row, "article": " ".join(as_text("article", row["article"]).split()[:words])}


@_for_rows_with("concepts")
def commongen(row: Row, separator: str = " ") -> Row:
    words = as_texts("concepts", _read_list(row, "concepts"))
    made = {**row, "concepts": words, "prompt": separator.join(words)}
    return made | ({"completion": row["target"]} if "target" in row else {})


@_for_rows_with("dialog")
def daily_dialog(row: Row, context: int) -> list[Row]:
    """Make a row for each turn that follows `context` others."""
    said = as_texts("dialog", _read_list(row, "dialog"))
    names = {"emotion": "emotion", "act": "intent"}
    labels = {ours: _read_list(row, theirs) for theirs, ours in names.items() if theirs in row}
    if any(len(values) != len(said) for values in labels.values()):
        raise UsageError("'act' and 'emotion' should have an entry for each turn of 'dialog'.")
    return [
        {
            "prompt": _END_OF_TURN.join(said[at - context : at]),
            "completion": said[at] + _END_OF_TURN,
            **{name: [values[at]] for name, values in labels.items()},
        }
        for at in range(context, len(said))
    ]


@_for_rows_with("document")
def narrative_qa(row: Row) -> Row:
    """Write the prompt as UnifiedQA does: in lower case, with a backslash and an n in between."""
    summary = _read_nested(row, "document")["summary"]["text"]
    question, answers = (
        _read_nested(row, "question")["text"],
        _field(_read_nested(row, "answers"), "text"),
    )
    return {
        "prompt": f"{question} \\n {' '.join(summary.split())}".lower(),
        "references": [text.strip().lower() for text in answers],
    }


@_for_rows_with("table")
def totto(row: Row, whole: bool = False) -> Row:
    """Mark up the highlighted cells or the `whole` table as ToTTo does: bare, then with titles."""
    cells = _read_list(row, "table")
    marked = [(line, place) for line, place in _read_list(row, "highlighted_cells")]
    if not all(line < len(cells) and place < len(cells[line]) for line, place in marked):
        raise UsageError("'highlighted_cells' names a cell that 'table' does not have.")
    if whole:
        parts = [_table_row(cells, line, marked) for line in range(len(cells))]
    else:
        parts = [_cell(cells, line, place, "cell") for line, place in marked]
    markup = _tag("table", *parts)
    titles = [
        _tag(f"{part}_title", title)
        for part in ("page", "section")
        if (title := row.get(f"table_{part}_title"))
    ]
    return {
        "prompt": markup + " ".join([*titles, markup]),
        "references": _field(_read_nested(row, "sentence_annotations"), "final_sentence"),
        "raw_table": row,
    }


def _table_row(cells: list[list[Row]], line: int, marked: list[tuple[int, int]]) -> str:
    tags = [
        "highlighted_cell" if (line, at) in marked else "cell" for at in range(len(cells[line]))
    ]
    return _tag("row", *(_cell(cells, line, at, tag) for at, tag in enumerate(tags)))


def _cell(cells: list[list[Row]], line: int, place: int, tag: str) -> str:
    """Write a cell with the headers above it and those to its left."""
    columns = _spans(cells[line])[place]
    above = [
        cell
        for earlier in cells[:line]
        for cell, span in zip(earlier, _spans(earlier), strict=True)
        if span.start < columns.stop and columns.start < span.stop
    ]
    headers = [
        _tag(kind, cell["value"])
        for kind, found in (("col_header", above), ("row_header", cells[line][:place]))
        for cell in found
        if cell["is_header"]
    ]
    return _tag(tag, cells[line][place]["value"], *headers)


def _spans(cells: list[Row]) -> list[range]:
    edges = list(accumulate((cell["column_span"] for cell in cells), initial=0))
    return list(map(range, edges, edges[1:]))


def _tag(tag: str, *parts: str) -> str:
    return " ".join([f"<{tag}>", *parts, f"</{tag}>"])


def _field(records: Any, name: str) -> list[str]:
    """Return one field of each record. `datasets` may store them as a record of lists."""
    return records[name] if isinstance(records, Mapping) else [one[name] for one in records]


def _read_list(row: Row, column: str) -> list[Any]:
    value = _parse_cell(row[column])
    if not isinstance(value, list | tuple):
        raise UsageError(
            f'{column!r} should be a list, as in ["a", "b"]; found {row[column]!r:.60}.'
        )
    return list(value)


def _read_nested(row: Row, column: str) -> Any:
    if not isinstance(value := _parse_cell(row[column]), Mapping | list | tuple):
        raise UsageError(f"{column!r} should have the hub set's fields; found {row[column]!r:.60}.")
    return value


def _parse_cell(value: Any) -> Any:
    """Parse a list or a record that a CSV cell holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
