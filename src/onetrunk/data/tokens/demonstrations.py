"""Encoders for rows that hold responses: demonstrations, preference pairs and rewarded texts.

A prompt gets the ids that it has in sampling, and its response is encoded apart from it. Encoded
as one text, a token could span the boundary, and the model would never meet that input again.
"""

from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.columns.messages import (
    is_imitated,
    is_more_than_text,
    reply_of,
    says_anything,
    turns_column,
)
from onetrunk.data.columns.purposes import demonstration_kind, is_labelled_bad, is_pair
from onetrunk.data.columns.table import references_of
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.chat_writer import Reply
from onetrunk.data.tokens.conversation import CHAT_COLUMNS, Conversation
from onetrunk.data.tokens.prompts import FittedPrompt, Generator, PromptEncoder
from onetrunk.data.tokens.rendering import abridge, is_long
from onetrunk.data.tokens.tokenise import Notes, Request


class DemonstrationEncoder:
    NO_RESPONSE = "dropped {} rows that have no response to learn"

    def __init__(self, form: TextFormat, model: Generator) -> None:
        self.tokenizer = tokenizer = model.tokenizer
        self._prompts = PromptEncoder(form, model)
        self.tokens = self._prompts.tokens
        self._chats = self._prompts.chats
        self._form = form
        self._model = model
        self._continues = model.response_continues_prompt
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @property
    def settings(self) -> object:
        return "demonstrations", self._prompts.settings, self._model.context, self._model.start_ids

    def content(self, row: Row) -> object:
        if "messages" in row:
            self._prompts.ensure_chat_template()
        return _lesson(row), self._prompts.content(row), self._is_bad(row)

    def foresee(self, row: Row) -> list[Request]:
        kind, lesson = _lesson(row)
        if isinstance(lesson, str) and is_long(lesson, self._form.max_completion_tokens):
            return []
        if kind == "text":
            return [("wrapped", lesson)]
        if not isinstance(lesson, str) or self._prompts.is_chat(row):
            return []  # writing each turn out twice would cost more than a batch saves
        following = f"\n{self._prompts.template.continuation(lesson)}"
        response: Request = ("bare", following) if self._continues else ("target", lesson)
        return [*self._prompts.foresee(row), response]

    def encode(self, row: Row, notes: Notes) -> Example:
        if self._is_bad(row):
            notes.add("dropped {} rows whose label is false")
            return []
        kind, lesson = _lesson(row)
        if kind == "messages":
            texts = self._encode_chat(self._chats.open(row, lesson), notes)
        elif kind == "text":
            texts = self._encode_text(lesson, notes)
        else:
            texts = [self._encode_exchange(row, lesson, notes)] if _teaches(lesson) else []
        if not texts:
            notes.add(self.NO_RESPONSE)
        return texts

    def check(self, text: Text) -> None:
        self._model.check(text)

    def _is_bad(self, row: Row) -> bool:
        is_in_prompt = "label" in self._prompts.template.fields
        return self._form.format_version > 1 and not is_in_prompt and is_labelled_bad(row)

    def _encode_chat(self, chat: Conversation, notes: Notes) -> Example:
        """Encode a chat as one sequence, as long as each turn's prompt extends what came before.

        It does not after a cut, where a template rewrites earlier turns, or for an encoder.
        """
        texts: Example = []
        for at, reply in self._chats.replies(chat):
            before = chat.holding(chat.messages[:at])
            prompt = self._prompts.fit_chat(before, notes, new_turn=not isinstance(reply, str))
            response = self._truncate_response(self._response_ids(prompt, reply), notes)
            so_far = texts[-1].ids if texts else []
            if so_far and self._continues and prompt.ids[: len(so_far)] == so_far:
                texts.append(_extend(texts.pop(), prompt.ids[len(so_far) :], response))
            else:
                texts.append(Text(prompt.ids, response, []))
        return texts

    def _encode_exchange(self, row: Row, reply: str | Messages, notes: Notes) -> Text:
        """Encode a prompt and all of one response as one sequence."""
        prompt = self._prompts.fit_prompt(row, notes, new_turn=not isinstance(reply, str))
        if isinstance(reply, str):
            text = Text(prompt.ids, self._response_ids(prompt, reply), [])
        elif prompt.chat is not None:
            text = self._encode_turns(prompt.ids, prompt.chat, reply)
        elif is_more_than_text(reply):
            raise UsageError(
                "this response has tool calls, reasoning or several turns, and its prompt is "
                "plain text. Set data.chat to true."
            )
        else:
            text = Text(prompt.ids, self._response_ids(prompt, reply[0]["content"]), [])
        response = self._truncate_response(text.response, notes)
        text = Text(text.prompt, response, [slot for slot in text.given if slot < len(response)])
        if not text.labels and text.given:
            raise UsageError("no token of this response is left to learn, since its weight is 0.")
        return text

    def _encode_turns(self, prompt: Ids, chat: Conversation, turns: Messages) -> Text:
        """Encode each reply as it was generated, and what lies between them without a loss."""
        if len(turns) > 1 and not self._continues:
            raise UsageError("an encoder-decoder model cannot score a response of several turns.")
        text, previous = Text(prompt, [], []), None
        for turn in turns:
            if turn["role"] == "assistant":
                between: Ids = [] if previous is None else self._between_ids(text, chat, previous)
                ids = self._response_ids(FittedPrompt(prompt, chat), turn)
                parts = (between, ids) if is_imitated(turn) else (between + ids, [])
                text, previous = _extend(text, *parts), len(chat.messages)
            chat = chat.followed_by(turn)
        return text

    def _between_ids(self, so_far: Text, chat: Conversation, previous: int) -> Ids:
        self._chats.check_prompt(chat, new_turn=True)
        written = self._chats.write_prompt(chat, new_turn=True)
        ids = self.tokens.bare_ids(self._abridge(written, after=so_far.length))
        if ids[: so_far.length] == so_far.ids:
            return ids[so_far.length :]
        end = self.tokenizer.decode(so_far.response[-1:])
        return self._chats.encode_after(str(end), self._chats.write_between(chat, previous))

    def _response_ids(self, prompt: FittedPrompt, reply: Reply) -> Ids:
        if prompt.chat is not None:
            if self._continues:
                return self._chats.encode_reply(prompt.chat, reply)
            reply = self._chats.write_target(prompt.chat, reply)
        assert isinstance(reply, str)
        if self._continues:
            ids = self.tokens.following_ids(
                self._abridge(self._prompts.template.continuation(reply))
            )
        else:
            ids = self._target_ids(self._abridge(reply))
        return ids if ids[-1:] == self._end else ids + self._end

    def _target_ids(self, text: str) -> Ids:
        """Encode labels, less an opening token that the decoder is given anyway."""
        labels = self.tokens.target_ids(text)
        return labels[1:] if labels[:1] == self._model.start_ids[1:] else labels

    def _encode_text(self, text: str, notes: Notes) -> Example:
        """Encode plain text in pieces that fit the context, so that each token is learned once."""
        if not self._continues:
            raise UsageError(
                "an encoder-decoder model cannot learn from plain text. Name a prompt and a "
                "completion in data.columns."
            )
        if self._form.template is not None or self._form.max_prompt_tokens is not None:
            raise UsageError(
                "plain text has no prompt, so data.template and data.max_prompt_tokens do not "
                "apply. Remove them."
            )
        if self._form.system is not None:
            raise UsageError("plain text has no prompt, so data.system does not apply. Remove it.")
        if not text.strip():
            return []
        ids = self._prompts.text_ids(self._abridge(text))
        ids = ids if ids[-1:] == self._end else ids + self._end
        ids = ids[:1] + self._truncate_response(ids[1:], notes)
        size = (self._model.context or len(ids) + 1) - 1
        return [Text([ids[at - 1]], ids[at : at + size], []) for at in range(1, len(ids), size)]

    def _abridge(self, text: str, after: int = 0) -> str:
        """Drop what lies far beyond the limit of a response that begins `after` so many tokens."""
        limit = self._form.max_completion_tokens
        return abridge(text, limit and after + limit, self.tokenizer)

    def _truncate_response(self, response: Ids, notes: Notes) -> Ids:
        """Cut a response to its limit. It loses its EOS too, since it did not end there."""
        limit = self._form.max_completion_tokens
        if limit is not None and len(response) > limit:
            notes.add(f"shortened {{}} completions to {limit} tokens")
        return response[:limit]


def _extend(text: Text, between: Ids, reply: Ids) -> Text:
    """Append ids that carry no loss, and then ids that do."""
    given = range(len(text.response), len(text.response) + len(between))
    return Text(text.prompt, text.response + between + reply, [*text.given, *given])


def has_lesson(row: Row) -> bool:
    return bool(_lesson(row)[1])


def _teaches(reply: str | Messages) -> bool:
    if isinstance(reply, str):
        return bool(reply.strip())
    return any(is_imitated(turn) and says_anything(turn) for turn in reply)


def _lesson(row: Row) -> tuple[str, Any]:
    """Return the kind and content of what a row teaches, or else its reference, or ""."""
    kind = demonstration_kind(row)
    if kind in row:
        return kind, reply_of(row, kind)
    return "completion", [*references_of(row), ""][0]


class PreferenceEncoder(DemonstrationEncoder):
    """The chosen response, then the rejected one. An empty one is a stop and nothing else."""

    @property
    def settings(self) -> object:
        return type(self).__name__, super().settings

    def content(self, row: Row) -> object:
        return list(map(super().content, self._sides(row)))

    def foresee(self, row: Row) -> list[Request]:
        return [request for own in map(super().foresee, self._sides(row)) for request in own]

    def encode(self, row: Row, notes: Notes) -> Example:
        chosen, rejected = (
            self._encode_exchange(row, reply_of(row, side), notes)
            for side in ("chosen", "rejected")
        )
        if chosen == rejected:
            notes.add("dropped {} pairs whose sides read the same")
            return []
        return [chosen, rejected]

    def _sides(self, row: Row) -> list[Row]:
        shared = {
            name: row[name] for name in row if name not in ("messages", turns_column("completion"))
        }
        return [shared | {"completion": reply_of(row, side)} for side in ("chosen", "rejected")]


class RewardedEncoder(PreferenceEncoder):
    """A pair, or one text for each reward: a completion, a chat's last reply, or plain text."""

    _rating = "reward"

    def encode(self, row: Row, notes: Notes) -> Example:
        if is_pair(row, self._rating):
            return super().encode(row, notes)
        (row,) = self._sides(row)
        if "prompt" in row and "completion" in row:
            return [self._encode_exchange(row, reply_of(row, "completion"), notes)]
        texts = []
        if "text" in row:
            start = abridge(row["text"], self._model.context, self.tokenizer)
            texts = self._encode_text(start, notes)
        if len(texts) != 1:
            notes.add("shortened {} texts to the context" if texts else self.NO_RESPONSE)
        return texts[:1]

    def _sides(self, row: Row) -> list[Row]:
        if is_pair(row, self._rating):
            return super()._sides(row)
        if "messages" not in row:
            return [row]
        chat = row["messages"]
        replies = [at for at, turn in enumerate(chat) if at and turn["role"] == "assistant"]
        if not replies:
            return [{"messages": chat}]
        reply = self._chats.as_reply(chat[replies[-1]])
        columns = {name: row.get(name) for name in CHAT_COLUMNS}
        return [columns | {"prompt": chat[: replies[-1]], "completion": reply}]


class LabelledEncoder(RewardedEncoder):
    """A pair, or one text that is marked good or bad."""

    _rating = "label"
