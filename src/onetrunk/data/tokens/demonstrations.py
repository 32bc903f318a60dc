"""Rows to learn from by imitation: a prompt and its completion, a chat, or plain text.

A prompt gets the ids that it has in sampling, and its response is encoded apart from it. Encoded
as one text, a token could span the boundary, and the model would never meet that input again.
"""

from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.columns.standardise import demonstration_kind
from onetrunk.data.columns.table import references_of
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.batch_tokenizer import Request
from onetrunk.data.tokens.prompts import Generator, PromptEncoder
from onetrunk.data.tokens.tokenise import Notes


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

    def foreseen(self, row: Row) -> list[Request]:
        kind, lesson = _lesson(row)
        if kind == "text":
            return [("wrapped", lesson)]
        if kind == "messages" or not isinstance(row["prompt"], str):
            return []  # writing each turn out twice would cost more than a batch saves
        following = f"\n{self._prompts.template.continuation(lesson)}"
        response: Request = ("bare", following) if self._continues else ("target", lesson)
        return [*self._prompts.foreseen(row), response]

    def example(self, row: Row, notes: Notes) -> Example:
        kind, lesson = _lesson(row)
        if kind == "messages":
            texts = self._conversation(lesson, notes)
        elif kind == "text":
            texts = self._windows(lesson, notes)
        else:
            texts = [self._answer(row, lesson, notes)] if lesson.strip() else []
        if not texts:
            notes.add(self.NO_RESPONSE)
        return texts

    def check(self, text: Text) -> None:
        self._model.check(text)

    def _conversation(self, messages: Messages, notes: Notes) -> Example:
        """One sequence, as long as each turn's prompt begins with all that came before.

        It does not after a cut, where a template rewrites earlier turns, or for an encoder.
        """
        texts: Example = []
        for at, turn in enumerate(messages):
            if at == 0 or turn["role"] != "assistant" or not turn["content"].strip():
                continue
            text = self._answer({"prompt": messages[:at]}, turn["content"], notes)
            so_far = texts[-1].prompt + texts[-1].response if texts else []
            if so_far and self._continues and text.prompt[: len(so_far)] == so_far:
                prompt, response, given = texts.pop()
                between = text.prompt[len(so_far) :]
                given = [*given, *range(len(response), len(response) + len(between))]
                text = Text(prompt, response + between + text.response, given)
            texts.append(text)
        return texts

    def _answer(self, row: Row, completion: str, notes: Notes) -> Text:
        fields, prompt = self._prompts.fitted(row, notes)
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
        return Text(prompt, self._limited(response, notes), [])

    def _turn_ids(self, chat: Messages, completion: str) -> Ids:
        """What the chat template writes after the prompt, up to its end-of-turn marker."""
        before = self._prompts.chat_text(chat)
        whole = rendering.chat_text(self.tokenizer, rendering.append_answer(chat, completion))
        turn = whole[len(before) :].rstrip() if whole.startswith(before) else completion
        return self._following_ids(turn)

    def _following_ids(self, text: str) -> Ids:
        """SentencePiece opens a text with a space. After a line break, it does not."""
        ids = self.tokens.bare_ids(f"\n{text}")
        if ids[: len(self._anchor)] == self._anchor:
            return ids[len(self._anchor) :]
        return self.tokens.bare_ids(text)

    def _target_ids(self, text: str) -> Ids:
        """The tokenizer's own labels, less an opening token that the decoder is given anyway."""
        labels = self.tokens.target_ids(text)
        return labels[1:] if labels[:1] == self._model.start_ids[1:] else labels

    def _windows(self, text: str, notes: Notes) -> Example:
        """A text beyond the context is learned in pieces, each token once."""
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
        ids = ids[:1] + self._limited(ids[1:], notes)
        size = (self._model.context or len(ids) + 1) - 1
        return [Text([ids[at - 1]], ids[at : at + size], []) for at in range(1, len(ids), size)]

    def _limited(self, response: Ids, notes: Notes) -> Ids:
        """A response that is cut loses its EOS too: it did not end there."""
        limit = self._form.max_completion_tokens
        if limit is not None and len(response) > limit:
            notes.add(f"shortened {{}} completions to {limit} tokens")
        return response[:limit]


def has_lesson(row: Row) -> bool:
    return bool(_lesson(row)[1])


def _lesson(row: Row) -> tuple[str, Any]:
    """Rows that were read as prompts, for perplexity, may have a reference or nothing."""
    kind = demonstration_kind(row)
    return (kind, row[kind]) if kind in row else ("completion", [*references_of(row), ""][0])
