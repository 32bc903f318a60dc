"""Encoders for rows that hold responses: demonstrations, preference pairs and rewarded texts.

A prompt gets the ids that it has in sampling, and its response is encoded apart from it. Encoded
as one text, a token could span the boundary, and the model would never meet that input again.
"""

from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.columns.standardise import demonstration_kind, is_pair
from onetrunk.data.columns.table import references_of
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.prompts import Generator, PromptEncoder
from onetrunk.data.tokens.tokenise import Notes, Request


class DemonstrationEncoder:
    NO_RESPONSE = "dropped {} rows that have no response to learn"

    def __init__(self, form: TextFormat, model: Generator) -> None:
        self.tokenizer = tokenizer = model.tokenizer
        self._prompts = PromptEncoder(form, model)
        self.tokens = self._prompts.tokens
        self._form = form
        self._model = model
        self._continues = model.response_continues_prompt
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._turn_ends = {*(special - {tokenizer.unk_token_id}), *self._end}  # GPT-2's unk is EOS
        self._anchor = self.tokens.bare_ids("\n")

    @property
    def settings(self) -> object:
        return "demonstrations", self._prompts.settings, self._model.context, self._model.start_ids

    def content(self, row: Row) -> object:
        return _lesson(row), self._prompts.content(row)

    def foresee(self, row: Row) -> list[Request]:
        kind, lesson = _lesson(row)
        if kind == "text":
            return [("wrapped", lesson)]
        if kind == "messages" or not isinstance(row["prompt"], str):
            return []  # writing each turn out twice would cost more than a batch saves
        following = f"\n{self._prompts.template.continuation(lesson)}"
        response: Request = ("bare", following) if self._continues else ("target", lesson)
        return [*self._prompts.foresee(row), response]

    def encode(self, row: Row, notes: Notes) -> Example:
        kind, lesson = _lesson(row)
        if kind == "messages":
            texts = self._encode_chat(lesson, notes)
        elif kind == "text":
            texts = self._encode_text(lesson, notes)
        else:
            texts = [self._encode_exchange(row, lesson, notes)] if lesson.strip() else []
        if not texts:
            notes.add(self.NO_RESPONSE)
        return texts

    def check(self, text: Text) -> None:
        self._model.check(text)

    def _encode_chat(self, messages: Messages, notes: Notes) -> Example:
        """Encode a chat as one sequence, as long as each turn's prompt extends what came before.

        It does not after a cut, where a template rewrites earlier turns, or for an encoder.
        """
        texts: Example = []
        for at, turn in enumerate(messages):
            if at == 0 or turn["role"] != "assistant" or not turn["content"].strip():
                continue
            text = self._encode_exchange({"prompt": messages[:at]}, turn["content"], notes)
            so_far = texts[-1].prompt + texts[-1].response if texts else []
            if so_far and self._continues and text.prompt[: len(so_far)] == so_far:
                prompt, response, given = texts.pop()
                between = text.prompt[len(so_far) :]
                given = [*given, *range(len(response), len(response) + len(between))]
                text = Text(prompt, response + between + text.response, given)
            texts.append(text)
        return texts

    def _encode_exchange(self, row: Row, completion: str, notes: Notes) -> Text:
        fields, prompt = self._prompts.fit_prompt(row, notes)
        if not self._continues:
            response = self._target_ids(completion)
        elif isinstance(row["prompt"], str):
            response = self._following_ids(self._prompts.template.continuation(completion))
        else:
            response = self._turn_ids(rendering.with_contents(row["prompt"], fields), completion)
        is_chat_turn = self._continues and not isinstance(row["prompt"], str)
        endings = self._turn_ends if is_chat_turn else self._end
        if not response or response[-1] not in endings:
            response = response + self._end
        return Text(prompt, self._truncate_response(response, notes), [])

    def _turn_ids(self, chat: Messages, completion: str) -> Ids:
        """Encode what the chat template writes after the prompt, up to its end-of-turn marker."""
        before = self._prompts.chat_text(chat)
        whole = rendering.chat_text(self.tokenizer, rendering.append_answer(chat, completion))
        turn = whole[len(before) :].rstrip() if whole.startswith(before) else completion
        return self._following_ids(turn)

    def _following_ids(self, text: str) -> Ids:
        """Encode a continuation after a line break, where SentencePiece adds no space."""
        ids = self.tokens.bare_ids(f"\n{text}")
        if ids[: len(self._anchor)] == self._anchor:
            return ids[len(self._anchor) :]
        return self.tokens.bare_ids(text)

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
        if not text.strip():
            return []
        ids = self._prompts.text_ids(text)
        ids = ids if ids[-1:] == self._end else ids + self._end
        ids = ids[:1] + self._truncate_response(ids[1:], notes)
        size = (self._model.context or len(ids) + 1) - 1
        return [Text([ids[at - 1]], ids[at : at + size], []) for at in range(1, len(ids), size)]

    def _truncate_response(self, response: Ids, notes: Notes) -> Ids:
        """Cut a response to its limit. It loses its EOS too, since it did not end there."""
        limit = self._form.max_completion_tokens
        if limit is not None and len(response) > limit:
            notes.add(f"shortened {{}} completions to {limit} tokens")
        return response[:limit]


def has_lesson(row: Row) -> bool:
    return bool(_lesson(row)[1])


def _lesson(row: Row) -> tuple[str, Any]:
    """Return the kind and content of what a row teaches, or else its reference, or ""."""
    kind = demonstration_kind(row)
    return (kind, row[kind]) if kind in row else ("completion", [*references_of(row), ""][0])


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
            self._encode_exchange(row, row[side], notes) for side in ("chosen", "rejected")
        )
        if chosen == rejected:
            notes.add("dropped {} pairs whose sides read the same")
            return []
        return [chosen, rejected]

    def _sides(self, row: Row) -> list[Row]:
        shared = {name: row[name] for name in row if name != "messages"}
        return [shared | {"completion": row[side]} for side in ("chosen", "rejected")]


class RewardedEncoder(PreferenceEncoder):
    """A pair, or one text for each reward: a completion, a chat's last reply, or plain text."""

    def encode(self, row: Row, notes: Notes) -> Example:
        if is_pair(row):
            return super().encode(row, notes)
        (row,) = self._sides(row)
        if "prompt" in row and "completion" in row:
            return [self._encode_exchange(row, row["completion"], notes)]
        texts = self._encode_text(row["text"], notes) if "text" in row else []
        if len(texts) != 1:
            notes.add("shortened {} texts to the context" if texts else self.NO_RESPONSE)
        return texts[:1]

    def _sides(self, row: Row) -> list[Row]:
        if is_pair(row):
            return super()._sides(row)
        if "messages" not in row:
            return [row]
        chat = row["messages"]
        replies = [at for at, turn in enumerate(chat) if at and turn["role"] == "assistant"]
        if not replies:
            return [{"messages": chat}]
        return [{"prompt": chat[: replies[-1]], "completion": chat[replies[-1]]["content"]}]
