"""Prompt and completion as the one text that a classifier reads, in training and as a reward."""

from collections.abc import Callable
from functools import partial
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from onetrunk.core.errors import UsageError
from onetrunk.core.template import Template
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.columns.chats import message
from onetrunk.data.columns.messages import as_plain_text, reply_of
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.conversation import CHAT_COLUMNS, Conversation
from onetrunk.data.tokens.rendering import Fitted, abridge, first_tokens, fit, is_long
from onetrunk.data.tokens.tokenise import BatchTokenizer, Notes, Request, require_encodable
from onetrunk.data.tokens.versions import chat_writer

PROMPT_CUT = "shortened the prompt in {} rows"

_PROMPT_SHARE = 4  # a long completion leaves the prompt a quarter of the context

# From a limit, a response's text and the prompt's fields. Beyond the limit, the ids are abridged.
_Encode = Callable[[int, str, list[str]], Ids]


class ClassifierEncoder:
    def __init__(
        self,
        form: TextFormat,
        tokenizer: PreTrainedTokenizerBase,
        context: int,
        reads_whole: bool = False,
    ) -> None:
        """One that `reads_whole` never cuts a completion, and refuses any that cannot fit."""
        self._reads_whole = reads_whole
        self.tokenizer = tokenizer
        self.tokens = BatchTokenizer(tokenizer)
        self.template = Template(form.template or "{prompt}")
        self._form = form
        self._context = context
        self._closing_eos = [t for t in tokenizer.encode("a")[-1:] if t == tokenizer.eos_token_id]
        self._has_chat_template = has_template = bool(tokenizer.chat_template)
        self._sends_as_chat = has_template and form.sends_as_chat(has_template)
        self._chats = chat_writer(form, self.tokens)

    def ids(self, row: Row, reply: str | Messages, notes: Notes) -> Ids:
        if not self.is_chat(row):
            completion = reply if isinstance(reply, str) else as_plain_text(reply)
        else:
            completion = reply if isinstance(reply, str) else reply[-1]["content"]
        if isinstance(row["prompt"], str):
            return self._fit(completion, *self._text_parts(row, reply), notes)

        def fits(chat: Conversation) -> bool:
            fields, encode = self._chat_parts(row, chat, reply)
            limit = self._form.max_prompt_tokens
            if limit and len(self._chat_parts(row, chat, "")[1](limit, "", fields)) > limit:
                return False
            return len(encode(self._context, completion, fields)) <= self._context

        whole = self._chats.open(rendering.without_placed_system(self.template, row), row["prompt"])
        if (chat := self._chats.shorten(whole, fits)) != whole:
            notes.add(PROMPT_CUT)
        return self._fit(completion, *self._chat_parts(row, chat, reply), notes)

    def is_chat(self, row: Row) -> bool:
        """Tell whether the row goes through the chat template."""
        if not isinstance(prompt := row["prompt"], str):
            return self._sends_as_chat or (self._has_chat_template and self._form.template is None)
        if self._sends_as_chat and self._form.chat == "auto":
            return not self._chats.is_written_out(prompt)
        return self._sends_as_chat

    def check_chat(self, row: Row) -> None:
        """Refuse a row of which the chat template would leave out a turn."""
        if self.is_chat(row) and self._form.template is None:
            prompt = row["prompt"]
            turns = [message("user", prompt)] if isinstance(prompt, str) else prompt
            self._chats.check_whole(self._chats.open(row, turns).answered("."))

    def _fit(self, completion: str, fields: list[str], encode: _Encode, notes: Notes) -> Ids:
        form, tokenizer, context = self._form, self.tokenizer, self._context
        whole_fields, whole_completion, side = fields, completion, form.truncation_side

        def fit_prompt(completion: str, limit: int) -> Fitted:
            return fit(fields, partial(encode, limit, completion), limit, side, tokenizer)

        if form.max_completion_tokens is not None and not self._reads_whole:
            require_encodable(completion)
            completion = first_tokens(completion, form.max_completion_tokens, tokenizer)
        if form.max_prompt_tokens is not None:
            fields = fit_prompt("", form.max_prompt_tokens).fields
        ids = encode(context, completion, fields)
        if len(ids) > context and self._reads_whole:
            least = [first_tokens(field, 1, tokenizer) for field in fields]
            if len(encode(context, completion, least)) > context:
                raise UsageError(
                    f"the text {completion!r:.60} does not fit in the model's context of {context} "
                    "tokens, and a part of it would not give its score. Use a model with a longer "
                    "context, or shorter texts, as with a lower generation.max_new_tokens."
                )
            fields, ids = fit_prompt(completion, context)
        elif len(ids) > context:
            reserve = len(encode(context, "", [""] * len(fields))) + context // _PROMPT_SHARE
            least = fit_prompt("", reserve).fields
            if len(encode(context, completion, least)) <= context:
                fields, ids = fit_prompt(completion, context)
            else:
                (completion,), ids = fit(
                    [completion], lambda c: encode(context, c[0], least), context, "end", tokenizer
                )
                fields = least
        if fields != whole_fields:
            notes.add(PROMPT_CUT)
        if completion != whole_completion:
            notes.add("shortened a completion in {} rows")
        return ids or [tokenizer.eos_token_id or 0]  # a model needs one position to read

    def _text_parts(self, row: Row, reply: str | Messages) -> tuple[list[str], _Encode]:
        """Return the texts that may be shortened, and how to encode them with a completion."""
        fields = rendering.field_values(self.template, row)
        if self.is_chat(row):
            return fields, partial(self._question_ids, row, reply)
        return fields, partial(self._plain_ids, self._opening(row))

    def _chat_parts(
        self, row: Row, chat: Conversation, reply: str | Messages
    ) -> tuple[list[str], _Encode]:
        if self._has_chat_template and self._form.template is None:
            return chat.contents, lambda limit, text, cut: self._chat_ids(
                chat.with_contents(cut), reply, limit, text
            )
        *before, opening = self._chats.write_lines(chat.answered(""))
        prompt = "".join(f"{line}\n" for line in before) + opening
        fields = rendering.field_values(self.template, row | {"prompt": prompt})
        if self._sends_as_chat:
            return fields, partial(self._question_ids, {}, reply)
        return fields, partial(self._plain_ids, "")

    def _opening(self, row: Row) -> str:
        return "" if self._sends_as_chat else rendering.system_opening(self._form, row)

    def _text(self, completion: str, fields: list[str]) -> str:
        prompt = rendering.fill_template(self.template, fields)
        return prompt + self.template.continuation(completion)

    def _plain_ids(self, opening: str, limit: int, text: str, fields: list[str]) -> Ids:
        whole = opening + self._text(text, fields)
        return self.tokens.wrapped_ids(abridge(whole, limit, self.tokenizer))

    def _question_ids(
        self, row: Row, reply: str | Messages, limit: int, text: str, fields: list[str]
    ) -> Ids:
        question = message("user", rendering.fill_template(self.template, fields))
        chat = self._chats.open(rendering.without_placed_system(self.template, row), [question])
        return self._chat_ids(chat, reply, limit, text + self.template.closing)

    def _chat_ids(self, prompt: Conversation, reply: str | Messages, limit: int, text: str) -> Ids:
        """Encode a chat that ends in the reply, whose last turn says `text`."""
        if isinstance(reply, str):
            chat = prompt.answered(text)
        else:
            chat = prompt.followed_by(*reply[:-1], reply[-1] | {"content": text})
        ids = self.tokens.bare_ids(abridge(self._chats.write_whole(chat), limit, self.tokenizer))
        # An encoder-decoder's score is read at an EOS, which its chat template may not write.
        return ids + [token for token in self._closing_eos if token not in ids]


class PairEncoder(ClassifierEncoder):
    """The chosen text, then the rejected one. Equal sides teach nothing, but count in a test."""

    def __init__(
        self,
        form: TextFormat,
        tokenizer: PreTrainedTokenizerBase,
        context: int,
        check_ids: Callable[[Ids], None],
        keep_ties: bool,
    ) -> None:
        super().__init__(form, tokenizer, context)
        self._check_ids = check_ids
        self._keeps_ties = keep_ties
        self._pad = tokenizer.pad_token_id

    @property
    def settings(self) -> object:
        form = rendering.format_settings(self._form, self.tokenizer)
        return "parted pairs", form, self._context, self._keeps_ties, self._pad

    def content(self, row: Row) -> object:
        columns = [row.get(name) for name in ("prompt", *self.template.fields, *CHAT_COLUMNS)]
        return columns, _replies(row)

    def foresee(self, row: Row) -> list[Request]:
        if not isinstance(row["prompt"], str) or self.is_chat(row):
            return []
        completions = [row["chosen"], row["rejected"]]
        if self._form.max_prompt_tokens is not None:
            completions.append("")  # the prompt is measured on its own
        opening, fields = self._opening(row), rendering.field_values(self.template, row)
        texts = [opening + self._text(text, fields) for text in completions]
        limits = (self._context, self._form.max_prompt_tokens, self._form.max_completion_tokens)
        least = min(filter(None, limits))
        return [("wrapped", text) for text in texts if not is_long(text, least)]

    def encode(self, row: Row, notes: Notes) -> Example:
        if self.is_chat(row):
            self._chats.require_tools(self._chats.open(row, [message("user", "")]))
        elif isinstance(row["prompt"], str) and not self._sends_as_chat:
            rendering.refuse_unwritten_tools(self._form, row)
        chosen, rejected = (self.ids(row, reply, notes) for reply in _replies(row))
        if chosen == rejected and not self._keeps_ties:
            notes.add("dropped {} pairs whose sides read the same")
            return []
        shared = len(commonprefix([chosen, rejected]))  # noqa: RUF071 (not paths)
        while shared and chosen[shared - 1] == self._pad:  # no score is read at the pad id
            shared -= 1
        return [Text(ids[:shared], ids[shared:], []) for ids in (chosen, rejected)]

    def check(self, text: Text) -> None:
        self._check_ids(text.ids)


def _replies(row: Row) -> list[str | Messages]:
    return [reply_of(row, side) for side in ("chosen", "rejected")]
