"""The one place where a row's prompt becomes token ids."""

import logging
from collections.abc import Callable, Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from onetrunk.data.config import DataConfig
from onetrunk.data.rows import PlacedRow
from onetrunk.data.truncation import shorten_to_fit
from onetrunk.errors import UsageError, suggest
from onetrunk.template import Template
from onetrunk.types import Ids, Messages, Prompt, Row

logger = logging.getLogger(__name__)

# The texts that may be shortened, and how to encode the prompt that is made of them.
_Parts = tuple[list[str], Callable[[list[str]], Ids]]


class PromptEncoder:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: PreTrainedTokenizerBase,
        response_continues_prompt: bool,
        check: Callable[[Ids], None],
    ) -> None:
        """`check` raises a UsageError for ids that the model cannot take."""
        self._config = config
        self._tokenizer = tokenizer
        self._template = Template(config.template or "{prompt}")
        self._check = check
        eos = tokenizer.eos_token_id
        self._drop_eos = response_continues_prompt and tokenizer.encode("a")[-1:] == [eos]

    def encode(self, key: str, rows: Sequence[PlacedRow]) -> list[Prompt]:
        prompts, shortened = [], 0
        for place, row in rows:
            try:
                ids, was_shortened = self._encode_row(row)
                self._check(ids)
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from error
            prompts.append(Prompt(row, ids))
            shortened += was_shortened
        if shortened:
            limit = self._config.max_prompt_tokens
            logger.warning(
                f"{key}: shortened {shortened} of {len(rows)} prompts to {limit} tokens."
            )
        return prompts

    def _encode_row(self, row: Row) -> tuple[Ids, bool]:
        is_text = isinstance(row["prompt"], str)
        fields, encode = self._text_parts(row) if is_text else self._chat_parts(row["prompt"])
        try:
            "".join(fields).encode()
        except UnicodeEncodeError as error:
            raise UsageError("the prompt holds half of a surrogate pair. Remove it.") from error
        ids = encode(fields)
        if not ids or not "".join(fields).strip():
            raise UsageError("the prompt is empty. Fill it in or remove the row.")
        limit = self._config.max_prompt_tokens
        if limit is None or len(ids) <= limit:
            return ids, False
        side = self._config.truncation_side
        shorter = shorten_to_fit(fields, encode, limit, side, self._tokenizer)
        if shorter is None:
            raise UsageError(
                f"the template or the chat markers leave no room for the prompt in {limit} tokens. "
                "Raise data.max_prompt_tokens."
            )
        return shorter, True

    def _text_parts(self, row: Row) -> _Parts:
        names = self._template.fields
        for name in names:
            if name not in row:
                raise UsageError(f"data.template needs a column {name!r}. {suggest(name, row)}")
            if row[name] is None:
                raise UsageError(f"data.template needs the column {name!r}, which is null here.")

        def encode(fields: list[str]) -> Ids:
            text = self._template.fill(dict(zip(names, fields, strict=True)))
            ids = self._tokenizer.encode(text, verbose=False)
            if ids[:2] == [self._tokenizer.bos_token_id] * 2:  # the text brought its own
                ids = ids[1:]
            return ids[:-1] if self._drop_eos else ids

        return [str(row[name]) for name in names], encode

    def _chat_parts(self, messages: Messages) -> _Parts:
        if self._config.template is not None:
            raise UsageError("data.template is for text prompts, and this one is a chat.")
        if not self._tokenizer.chat_template:
            raise UsageError(
                "the prompt is a chat, but the tokenizer has no chat template. "
                "Use text prompts, or a model.tokenizer that has one."
            )
        prefilled = messages[-1]["role"] == "assistant"

        def encode(fields: list[str]) -> Ids:
            chat = [{**turn, "content": text} for turn, text in zip(messages, fields, strict=True)]
            try:
                text = self._tokenizer.apply_chat_template(
                    chat,
                    tokenize=False,
                    add_generation_prompt=not prefilled,
                    continue_final_message=prefilled,
                )
            except (TemplateError, ValueError) as error:
                raise UsageError(f"the chat template refuses these messages: {error}") from error
            # The chat template writes every special token that the model expects.
            return self._tokenizer.encode(str(text), add_special_tokens=False, verbose=False)

        return [message["content"] for message in messages], encode
