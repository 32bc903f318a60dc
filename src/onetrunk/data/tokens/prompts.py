"""The one place where a row's prompt becomes a policy's token ids."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from transformers import GenerationConfig, PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.template import Template
from onetrunk.core.types import Example, Ids, Row, Text
from onetrunk.data.columns.chats import message
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.conversation import CHAT_COLUMNS, Conversation
from onetrunk.data.tokens.rendering import Fitted, abridge, fit, is_long
from onetrunk.data.tokens.tokenise import BatchTokenizer, Notes, Request
from onetrunk.data.tokens.versions import chat_writer


class Generator(Protocol):
    """What must be known of a language model to write its input."""

    tokenizer: PreTrainedTokenizerBase

    @property
    def response_continues_prompt(self) -> bool: ...

    @property
    def context(self) -> int | None: ...

    @property
    def start_ids(self) -> Ids: ...

    def generation_defaults(self) -> GenerationConfig: ...

    def check(self, text: Text, new_tokens: int = 0) -> None:
        """Raise a UsageError for ids that the model cannot take."""


class FittedPrompt(NamedTuple):
    ids: Ids
    chat: Conversation | None = None  # what is left of it, if the prompt is one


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
        self.form = form
        self._model = model
        self._new_tokens = new_tokens
        self.continues = model.response_continues_prompt
        self._drop_eos = self.continues and tokenizer.encode("a")[-1:] == [tokenizer.eos_token_id]
        self._sends_as_chat = form.sends_as_chat(bool(tokenizer.chat_template))
        stops = model.generation_defaults().eos_token_id
        self._stops = [stops] if isinstance(stops, int) else list(stops or ())
        self.chats = chat_writer(form, self.tokens, self._stops)

    @property
    def settings(self) -> object:
        form = rendering.format_settings(self.form, self.tokenizer)
        return "prompts", form, self.continues, self._sends_as_chat, self._stops

    def content(self, row: Row) -> object:
        if self._sends_as_chat or not isinstance(row.get("prompt", ""), str):
            self.ensure_chat_template()
        return [row.get(name) for name in ("prompt", *self.template.fields, *CHAT_COLUMNS)]

    def ensure_chat_template(self) -> None:
        rendering.ensure_chat_template(self.form, self.tokenizer, self.continues)

    def foresee(self, row: Row) -> list[Request]:
        request: Request
        if self.is_chat(row):
            request = "bare", self.chats.write_prompt(self._open(row))
        else:
            request = "wrapped", self._text(row, rendering.field_values(self.template, row))
        return [] if is_long(request[1], self.form.max_prompt_tokens) else [request]

    def encode(self, row: Row, notes: Notes) -> Example:
        return [Text(self.fit_prompt(row, notes).ids, [], [])]

    def check(self, text: Text) -> None:
        self._model.check(text, self._new_tokens)

    def is_chat(self, row: Row) -> bool:
        """Tell whether the row's prompt goes through the chat template."""
        if not isinstance(prompt := row["prompt"], str):
            return True
        if self._sends_as_chat and self.form.chat == "auto":
            return not self.chats.is_written_out(prompt)
        return self._sends_as_chat

    def fit_prompt(self, row: Row, notes: Notes, new_turn: bool = False) -> FittedPrompt:
        """Encode a row's prompt within the limit. `new_turn` closes a reply that ends it."""
        if not isinstance(row["prompt"], str):
            return self.fit_chat(self._open(row), notes, new_turn)
        fields = rendering.field_values(self.template, row)
        if not self._sends_as_chat:
            rendering.refuse_unwritten_tools(self.form, row)
        if not self.is_chat(row):
            fitted = self._fit(fields, lambda cut: self._plain_ids(row, cut), notes)
            return FittedPrompt(fitted.ids)
        return self.fit_question(row, notes)

    def fit_question(self, row: Row, notes: Notes) -> FittedPrompt:
        """Encode a row's text prompt as a user's message, within the limit."""
        fields = rendering.field_values(self.template, row)
        self.chats.check_prompt(self._as_question(row, fields))
        fields, ids = self._fit(fields, lambda cut: self._ids(self._as_question(row, cut)), notes)
        return FittedPrompt(ids, self._as_question(row, fields))

    def fit_chat(self, whole: Conversation, notes: Notes, new_turn: bool) -> FittedPrompt:
        if self.form.template is not None:
            raise UsageError("data.template is for text prompts, and this one is a chat.")
        chat = whole
        self.chats.check_prompt(whole, new_turn)
        if (limit := self.form.max_prompt_tokens) is not None:
            chat = self.chats.shorten(whole, lambda cut: len(self._ids(cut, new_turn)) <= limit)
        if chat != whole:
            notes.add(f"shortened {{}} prompts to {limit} tokens")
        contents, ids = self._fit(
            chat.contents, lambda cut: self._ids(chat.with_contents(cut), new_turn), notes
        )
        return FittedPrompt(ids, chat.with_contents(contents))

    def text_ids(self, text: str) -> Ids:
        ids = self.tokens.wrapped_ids(text)
        return ids[:-1] if self._drop_eos else ids

    def _fit(self, fields: list[str], encode: Callable[[list[str]], Ids], notes: Notes) -> Fitted:
        limit = self.form.max_prompt_tokens
        result = fit(fields, encode, limit, self.form.truncation_side, self.tokenizer)
        if not result.ids or not "".join(fields).strip():
            raise UsageError("the prompt is empty. Fill it in or remove the row.")
        if result.fields != fields:
            notes.add(f"shortened {{}} prompts to {limit} tokens")
        return result

    def _text(self, row: Row, fields: list[str]) -> str:
        text = rendering.fill_template(self.template, fields)
        # Here a prompt that would have been a chat is one already, with its system message.
        return text if self._sends_as_chat else rendering.system_opening(self.form, row) + text

    def _open(self, row: Row) -> Conversation:
        if isinstance(row["prompt"], str):
            return self._as_question(row, rendering.field_values(self.template, row))
        return self.chats.open(row, row["prompt"])

    def _as_question(self, row: Row, fields: list[str]) -> Conversation:
        question = message("user", rendering.fill_template(self.template, fields))
        return self.chats.open(rendering.without_placed_system(self.template, row), [question])

    def _ids(self, chat: Conversation, new_turn: bool = False) -> Ids:
        return self.tokens.bare_ids(self._abridge(self.chats.write_prompt(chat, new_turn)))

    def _plain_ids(self, row: Row, fields: list[str]) -> Ids:
        return self.text_ids(self._abridge(self._text(row, fields)))

    def _abridge(self, text: str) -> str:
        """Keep of a prompt that is far too long only enough to show that."""
        return abridge(text, self.form.max_prompt_tokens, self.tokenizer)
