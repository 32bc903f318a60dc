"""Writing a row out as text, and shortening its fields so that the text fits a token limit."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.template import Template
from onetrunk.core.types import Ids, Messages, Row
from onetrunk.data.config import Side

logger = logging.getLogger(__name__)

_PLAIN_TURNS = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}END_OF_ANSWER{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:END_OF_INPUT{% endif %}"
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


def with_contents(messages: Messages, contents: Iterable[str]) -> Messages:
    return [{**turn, "content": text} for turn, text in zip(messages, contents, strict=True)]


def append_answer(prompt: Messages, completion: str) -> Messages:
    """Add the completion as an assistant message, or continue a closing one."""
    if prompt and prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + completion}]
    return [*prompt, {"role": "assistant", "content": completion}]


def chat_text(tokenizer: PreTrainedTokenizerBase, chat: Messages, **options: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))
    except (TemplateError, ValueError) as error:
        raise UsageError(f"the chat template refuses these messages: {error}") from error


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase, is_decoder_input: bool) -> None:
    """Give a base model's tokenizer a plain template, which is then saved with the model."""
    if tokenizer.chat_template:
        return
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    eos = "{{ eos_token }}" if tokenizer.eos_token else ""
    turns = _PLAIN_TURNS.replace("END_OF_ANSWER", eos if is_decoder_input else "")
    turns = turns.replace("END_OF_INPUT", "" if is_decoder_input else eos)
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
