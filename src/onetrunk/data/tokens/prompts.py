"""The one place where a row's prompt becomes a policy's token ids."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.template import Template
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.rendering import Fitted, fit
from onetrunk.data.tokens.tokenise import BatchTokenizer, Notes, Request


class Generator(Protocol):
    """What must be known of a language model to write its input."""

    tokenizer: PreTrainedTokenizerBase

    @property
    def response_continues_prompt(self) -> bool: ...

    @property
    def context(self) -> int | None: ...

    @property
    def start_ids(self) -> Ids: ...

    def check(self, text: Text, new_tokens: int = 0) -> None:
        """Raise a UsageError for ids that the model cannot take."""


class PromptEncoder:
    def __init__(self, form: TextFormat, model: Generator, new_tokens: int = 0) -> None:
        self.tokenizer = tokenizer = model.tokenizer
        self.tokens = BatchTokenizer(tokenizer)
        self.template = Template(form.template or "{prompt}")
        if self.template.closing or not self.template.fields:
            raise UsageError(
                "data.template: a model that generates needs a prompt before {completion}, and "
                "nothing after it."
            )
        self._form = form
        self._model = model
        self._new_tokens = new_tokens
        self._continues = model.response_continues_prompt
        self._drop_eos = self._continues and tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]

    @property
    def settings(self) -> object:
        return "prompts", self._form.format_keys(), self._continues

    def content(self, row: Row) -> object:
        if not isinstance(row.get("prompt", ""), str) or "messages" in row:
            rendering.ensure_chat_template(self.tokenizer, self._continues)
        return [row.get(name) for name in ("prompt", *self.template.fields)]

    def foresee(self, row: Row) -> list[Request]:
        if not isinstance(row["prompt"], str):
            return [("bare", self.chat_text(row["prompt"]))]
        fields = rendering.field_values(self.template, row)
        return [("wrapped", rendering.fill_template(self.template, fields))]

    def encode(self, row: Row, notes: Notes) -> Example:
        return [Text(self.fit_prompt(row, notes).ids, [], [])]

    def check(self, text: Text) -> None:
        self._model.check(text, self._new_tokens)

    def fit_prompt(self, row: Row, notes: Notes) -> Fitted:
        prompt = row["prompt"]
        encode: Callable[[list[str]], Ids]
        if isinstance(prompt, str):
            fields, encode = rendering.field_values(self.template, row), self._template_ids
        elif self._form.template is not None:
            raise UsageError("data.template is for text prompts, and this one is a chat.")
        else:
            fields, encode = [turn["content"] for turn in prompt], partial(self._chat_ids, prompt)
        limit = self._form.max_prompt_tokens
        result = fit(fields, encode, limit, self._form.truncation_side, self.tokenizer)
        if not result.ids or not "".join(fields).strip():
            raise UsageError("the prompt is empty. Fill it in or remove the row.")
        if result.fields != fields:
            notes.add(f"shortened {{}} prompts to {limit} tokens")
        return result

    def text_ids(self, text: str) -> Ids:
        ids = self.tokens.wrapped_ids(text)
        return ids[:-1] if self._drop_eos else ids

    def chat_text(self, chat: Messages) -> str:
        prefilled = chat[-1]["role"] == "assistant"
        return rendering.chat_text(
            self.tokenizer,
            chat,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
        )

    def _template_ids(self, fields: list[str]) -> Ids:
        return self.text_ids(rendering.fill_template(self.template, fields))

    def _chat_ids(self, chat: Messages, contents: list[str]) -> Ids:
        text = self.chat_text(rendering.with_contents(chat, contents))
        return self.tokens.bare_ids(text)
