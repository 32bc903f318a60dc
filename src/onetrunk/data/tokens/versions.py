"""The chat writer for each version of the text format. A resumed run keeps its own."""

from collections.abc import Callable, Collection, Iterator

from onetrunk.core.types import Ids, Messages, Row
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.chat_writer import ChatWriter, Reply
from onetrunk.data.tokens.conversation import Conversation
from onetrunk.data.tokens.rendering import abridge
from onetrunk.data.tokens.tokenise import BatchTokenizer


def chat_writer(
    form: TextFormat, tokens: BatchTokenizer, stops: Collection[int] = ()
) -> ChatWriter:
    return (_Version1Writer if form.format_version == 1 else ChatWriter)(form, tokens, stops)


class _Version1Writer(ChatWriter):
    """A reply is only its text, the template gets only the messages, and no turn is dropped."""

    def open(self, row: Row, messages: Messages) -> Conversation:
        return Conversation(messages)

    def shorten(self, chat: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
        return chat

    def replies(self, chat: Conversation) -> Iterator[tuple[int, Reply]]:
        for at, turn in enumerate(chat.messages):
            if at and turn["role"] == "assistant" and turn["content"].strip():
                yield at, turn["content"]

    def as_reply(self, turn: Row) -> str | Messages:
        return turn["content"]

    def write_prompt(self, chat: Conversation, new_turn: bool = False) -> str:
        return self._template.render_as_given(chat, "continued" if chat.ends_in_reply else "cued")

    def check_prompt(self, chat: Conversation, new_turn: bool = False) -> None:
        pass

    def check_whole(self, chat: Conversation) -> None:
        pass

    def write_lines(self, chat: Conversation) -> list[str]:
        return chat.contents

    def encode_reply(self, chat: Conversation, reply: Reply) -> Ids:
        assert isinstance(reply, str)
        tokenizer = self._tokenizer
        prompt, whole = self.write_prompt(chat), self.write_whole(chat.answered(reply))
        text = whole[len(prompt) :].rstrip() if whole.startswith(prompt) else reply
        ids = self._tokens.following_ids(abridge(text, self._form.max_completion_tokens, tokenizer))
        last = tokenizer.added_tokens_decoder.get(ids[-1]) if ids else None
        is_ended = last is not None and last.special and ids[-1] != tokenizer.unk_token_id
        if is_ended or tokenizer.eos_token_id in (None, *ids[-1:]):
            return ids
        return [*ids, tokenizer.eos_token_id]

    def write_whole(self, chat: Conversation) -> str:
        return self._template.render_as_given(chat)

    @property
    def end_of_turn_ids(self) -> Ids:
        return []
