"""The pieces from which every encoder writes a row out as text."""

import logging
from collections.abc import Iterable
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.template import Template
from onetrunk.core.types import Messages, Row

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
    """A closing assistant message is continued."""
    if prompt and prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + completion}]
    return [*prompt, {"role": "assistant", "content": completion}]


def chat_text(tokenizer: PreTrainedTokenizerBase, chat: Messages, **options: Any) -> str:
    try:
        return str(tokenizer.apply_chat_template(chat, tokenize=False, **options))
    except (TemplateError, ValueError) as error:
        raise UsageError(f"the chat template refuses these messages: {error}") from error


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase, is_decoder_input: bool) -> None:
    """Gives a base model's tokenizer a plain one, which is then saved with the model."""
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
