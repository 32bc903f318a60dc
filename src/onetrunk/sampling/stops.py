"""Detecting the end of a response, and decoding its text. The sampled ids are never changed."""

from collections.abc import Iterable
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from onetrunk.core.types import Ids, Messages
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.sampling.config import GenerationConfig

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class ResponseReader:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        config: GenerationConfig,
        end_ids: Iterable[int],
        response_continues_prompt: bool,
    ) -> None:
        self.config = config
        self._continues = response_continues_prompt
        self._tokenizer = tokenizer
        form = StoredFormat.kept_by(tokenizer) or StoredFormat()
        self._hides_special = form.format_version == 1
        self._sends_as_chat = form.sends_as_chat(bool(tokenizer.chat_template))
        # What a tokenizer puts before each target, such as BART's BOS, is no part of the text.
        self._opening = [] if self._continues else tokenizer(text_target="")["input_ids"][:-1]
        # As stop strings, special tokens are matched by id.
        added = tokenizer.added_tokens_decoder
        special = {token.content: index for index, token in added.items() if token.special}
        self.stop_strings = [stop for stop in config.stop if stop not in special]
        named = [special[stop] for stop in config.stop if stop in special]
        self.stop_ids = sorted({*end_ids, *config.stop_ids, *named})
        self._minimum = config.min_new_tokens
        longest = max((len(stop.encode()) for stop in self.stop_strings), default=0)
        self._window = longest + _LONGEST_CHARACTER
        # SentencePiece drops the space that opens a text. After another word, it keeps it.
        self._anchor: Ids = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(
            tokenizer.decode(self._anchor, skip_special_tokens=self._hides_special)
        )
        self._word_gap = " " if self._decode(self._anchor).startswith(" ") else ""

    def has_ended(self, response: Ids) -> bool:
        """Return whether the last token is a stop id or completes a stop string."""
        if response[-1] in self.stop_ids:
            return True
        if not self.stop_strings or len(response) <= self._minimum:
            return False
        tail = response[-self._window :]
        # Cut inside a character, a run of byte tokens can decode to nothing but replacement marks.
        return self._cut_at_stop(response if "\ufffd" in self._decode(tail) else tail) is not None

    def completion(self, response: Ids, prompt: str | Messages) -> str:
        """Decode a response without its stop. If it continues a prompt, a leading space stays."""
        if response[-1] in self.stop_ids:
            text = self._decode(response[:-1])
        elif self.has_ended(response) and (cut := self._cut_at_stop(response)) is not None:
            text = cut
        else:
            text = self._decode(response)
        if isinstance(prompt, str):
            is_open = not self._sends_as_chat
        else:
            is_open = prompt[-1]["role"] == "assistant"
        return text if self._continues and is_open else text.removeprefix(self._word_gap)

    def _cut_at_stop(self, ids: Ids) -> str | None:
        """Return the text before a stop string that the last token completes, if there is one."""
        text = self._decode(ids)
        known = len(commonprefix([self._decode(ids[:-1]), text]))  # noqa: RUF071 (not paths)
        found = (text.find(stop, max(known - len(stop) + 1, 0)) for stop in self.stop_strings)
        start = min((at for at in found if at >= 0), default=None)
        return None if start is None else text[:start]

    def _decode(self, ids: Ids) -> str:
        """Decode all that the model wrote, tags included, less only padding."""
        hidden = (self._tokenizer.pad_token_id, *self._opening)
        text = self._tokenizer.decode(
            self._anchor + [token for token in ids if token not in hidden],
            skip_special_tokens=self._hides_special,
            clean_up_tokenization_spaces=False,
            spaces_between_special_tokens=False,
        )
        return str(text)[self._anchor_length :]
