"""Writing a row out as text, and shortening its fields so that the text fits a token limit."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from datetime import date as Day
from functools import cache
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.template import Template
from onetrunk.core.types import Ids, Row
from onetrunk.data.columns.names import as_text
from onetrunk.data.config import Side, TextFormat
from onetrunk.data.tokens.chat_template import writes_date
from onetrunk.data.tokens.tokenise import require_encodable

logger = logging.getLogger(__name__)

_MARGIN = 256  # tokens between those that are kept and the place where a long text is abridged
_CHARACTERS_A_TOKEN = 6
_WINDOWS_A_TEXT = 12  # a shorter text is cheaper to encode whole

_PLAIN_TURNS = (
    "TOOLS{% for message in messages %}{{ message.role | capitalize }}: WHOLE_MESSAGE"
    "{% if message.role == 'assistant' %}END_OF_ANSWER{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:END_OF_INPUT{% endif %}"
)
_PLAIN_TOOLS = "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
_PLAIN_MESSAGE = (
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)


def field_values(template: Template, row: Row) -> list[str]:
    for name in template.fields:
        if name not in row:
            raise UsageError(f"the template needs a column {name!r}. {suggest(name, row)}")
        if row[name] is None:
            raise UsageError(f"the template needs the column {name!r}, which is null here.")
    return [str(row[name]) for name in template.fields]


def fill_template(template: Template, values: list[str]) -> str:
    return template.prompt(dict(zip(template.fields, values, strict=True)))


def system_opening(form: TextFormat, row: Row) -> str:
    """Return what opens a prompt that is no chat. A template places the row's columns itself."""
    own = row.get("system") if form.template is None and form.format_version > 1 else None
    system = as_text("system", own) if own else form.system
    return f"{system}\n\n" if system else ""


def refuse_unwritten_tools(form: TextFormat, row: Row) -> None:
    """Refuse the tools of a row that is sent as plain text. A template places columns itself."""
    if row.get("tools") and form.template is None and form.format_version > 1:
        raise UsageError(
            "it has tools, which only a chat template can write, and its prompt is sent as plain "
            "text. Set data.chat to true, or remove the column."
        )


def without_placed_system(template: Template, row: Row) -> Row:
    """Return the row for the chat template, lest a system message be written twice."""
    return row | {"system": None} if "system" in template.fields else row


def format_settings(form: TextFormat, tokenizer: PreTrainedTokenizerBase) -> object:
    """Return the keys that decide a row's ids. The tokenizer holds the chat template itself."""
    date = (form.date or str(Day.today())) if writes_date(tokenizer) else None
    return form.format_keys() | {"date": date, "chat_template": None}


def ensure_chat_template(
    form: TextFormat, tokenizer: PreTrainedTokenizerBase, is_decoder_input: bool
) -> None:
    """Give a base model's tokenizer a plain template, which is then saved with the model."""
    if tokenizer.chat_template:
        return
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    eos = "{{ eos_token }}" if tokenizer.eos_token else ""
    turns = _PLAIN_TURNS.replace("END_OF_ANSWER", eos if is_decoder_input else "")
    turns = turns.replace("END_OF_INPUT", "" if is_decoder_input else eos)
    tools, whole = _PLAIN_TOOLS, _PLAIN_MESSAGE
    if form.format_version == 1:
        tools, whole = "", "{{ message.content }}"
    turns = turns.replace("TOOLS", tools).replace("WHOLE_MESSAGE", whole)
    tokenizer.chat_template = "{{ bos_token }}" * adds_bos + turns
    logger.warning(
        "The tokenizer has no chat template, so chats are written as 'User: ...' and "
        "'Assistant: ...' lines."
    )


class Fitted(NamedTuple):
    fields: list[str]
    ids: Ids


def fit(
    fields: list[str],
    encode: Callable[[list[str]], Ids],
    limit: int | None,
    side: Side,
    tokenizer: PreTrainedTokenizerBase,
) -> Fitted:
    """Cut the longest fields until `encode` gives at most `limit` ids.

    The whole prompt is encoded again after a cut, so its ids are those of a real text. For one that
    is too long, `encode` may give any ids beyond the limit.
    """
    ids = encode(fields)
    if limit is None or len(ids) <= limit:
        return Fitted(fields, ids)
    edges = [_kept_edges(field, limit, side, tokenizer) for field in fields]

    @cache
    def capped(cap: int) -> Fitted:
        shorter = [_cut(text, at, cap, side) for text, at in zip(fields, edges, strict=True)]
        return Fitted(shorter, encode(shorter))

    # A lone field fits in what the rest leaves, which saves the search for most prompts.
    room = limit - len(capped(1).ids) + 1
    if room < 1:
        raise UsageError(
            f"the template or the chat markers leave no room for the prompt in {limit} tokens. "
            "Raise data.max_prompt_tokens, or shorten the template."
        )
    if len(capped(room).ids) == limit:
        return capped(room)
    return capped(bisect_right(range(1, limit + 1), limit, key=lambda cap: len(capped(cap).ids)))


def first_tokens(text: str, count: int, tokenizer: PreTrainedTokenizerBase) -> str:
    return _cut(text, _kept_edges(text, count, "end", tokenizer), count, "end")


def is_long(text: str, limit: int | None) -> bool:
    """Tell whether a text is so far beyond a token limit that only its ends should be encoded."""
    return limit is not None and len(text) > _WINDOWS_A_TEXT * _first_window(limit)


def abridge(
    text: str, limit: int | None, tokenizer: PreTrainedTokenizerBase, side: Side = "end"
) -> str:
    """Drop most of a long text on one side, for what remains to stand in for it.

    That still has more than `limit` tokens, and so many at its other ends are the whole text's.
    Where they move with the place of the cut, as in a run of one letter, the text stays whole.
    """
    if limit is None or not (is_long(text, limit) and tokenizer.is_fast):
        return text
    require_encodable(text)

    def shorten(size: int, shift: int) -> str:
        head = {"start": 0, "middle": size, "end": size + shift}[side]
        return text[:head] + ("" if side == "end" else text[-size - shift :])

    def kept_tokens(part: str) -> object:
        edges = _token_edges(part, tokenizer)
        if len(edges) < limit + _MARGIN:
            return None
        head, tail = edges[: limit + 2], [len(part) - edge for edge in edges[-limit - 2 :]]
        return {"start": tail, "middle": (head, tail), "end": head}[side]

    size = _first_window(limit)
    while _WINDOWS_A_TEXT * size < len(text):
        kept = kept_tokens(part := shorten(size, 0))
        if kept and all(kept_tokens(shorten(size, shift)) == kept for shift in (1, 2, size + 3)):
            return part
        size *= 2
    return text


def _first_window(limit: int) -> int:
    return _CHARACTERS_A_TOKEN * (limit + _MARGIN)


def _kept_edges(text: str, limit: int, side: Side, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the token edges of a text. Only those that a cut to `limit` can use are exact."""
    part = abridge(text, limit, tokenizer, side)
    edges, dropped = _token_edges(part, tokenizer), len(text) - len(part)
    head = {"start": 1, "middle": len(edges) // 2, "end": len(edges) - 1}[side]
    return edges[:head] + [edge + dropped for edge in edges[head:]]


def _token_edges(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return the character offsets between a text's tokens, both ends included."""
    encoded = tokenizer(
        text, add_special_tokens=False, return_offsets_mapping=tokenizer.is_fast, verbose=False
    )
    count = len(encoded["input_ids"])
    if tokenizer.is_fast:
        return [0, *(end for _, end in encoded["offset_mapping"][:-1]), len(text)]
    return [0, *(len(text) * token // count for token in range(1, count)), len(text)]


def _cut(text: str, edges: list[int], keep: int, side: Side) -> str:
    if keep >= len(edges) - 1:
        return text
    head = {"start": 0, "middle": keep // 2, "end": keep}[side]
    return text[: edges[head]] + text[edges[head - keep - 1] :]
