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

logger = logging.getLogger(__name__)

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

    The whole prompt is encoded again after a cut, so its ids are those of a real text.
    """
    ids = encode(fields)
    if limit is None or len(ids) <= limit:
        return Fitted(fields, ids)
    edges = [_token_edges(field, tokenizer) for field in fields]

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
    return _cut(text, _token_edges(text, tokenizer), count, "end")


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
