"""A tokenizer that is told which texts are coming, and encodes them in one batch.

A text that was not foreseen is encoded on its own, so foresight decides the speed and never an id.
"""

from collections.abc import Iterable
from typing import Literal

from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids

Way = Literal["bare", "wrapped", "target"]
Request = tuple[Way, str]


class BatchTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._ready: dict[Way, dict[str, Ids]] = {}
        self._doubled_bos = [tokenizer.bos_token_id] * 2
        self._is_only_its_backend = all(
            getattr(type(tokenizer), method, None) is getattr(PreTrainedTokenizerFast, method)
            for method in ("encode", "__call__", "_encode_plus")
        )

    def prepare(self, requests: Iterable[Request]) -> None:
        """Replaces the batch before."""
        self._ready = {}
        for way, text in requests:
            if _is_encodable(text):
                self._ready.setdefault(way, {})[text] = []
        for way, ready in self._ready.items():
            texts = list(ready)
            ready.update(zip(texts, self._together(way, texts), strict=True))

    def bare_ids(self, text: str) -> Ids:
        """For text that holds its own special tokens, as a chat template's does."""
        return self._ids("bare", text)

    def wrapped_ids(self, text: str) -> Ids:
        """With the special tokens that the model expects, and one BOS if the text has its own."""
        ids = self._ids("wrapped", text)
        return ids[1:] if ids[:2] == self._doubled_bos else ids

    def target_ids(self, text: str) -> Ids:
        """An encoder-decoder's labels."""
        return self._ids("target", text)

    def _ids(self, way: Way, text: str) -> Ids:
        ids = self._ready.get(way, {}).get(text)
        return self._alone(way, encodable(text)) if ids is None else ids

    def _alone(self, way: Way, text: str) -> Ids:
        if way == "target":
            return self.tokenizer(text_target=text, verbose=False)["input_ids"]
        return self.tokenizer.encode(text, add_special_tokens=way == "wrapped", verbose=False)

    def _together(self, way: Way, texts: list[str]) -> list[Ids]:
        if not self._is_only_its_backend:
            return [self._alone(way, text) for text in texts]
        if way == "target":
            return self.tokenizer(text_target=texts, verbose=False)["input_ids"]
        self._alone(way, "")  # clears the backend of the padding and truncation of other calls
        backend = self.tokenizer.backend_tokenizer
        encodings = backend.encode_batch_fast(texts, add_special_tokens=way == "wrapped")
        return [encoding.ids for encoding in encodings]


def encodable(text: str) -> str:
    if not _is_encodable(text):
        raise UsageError("the text holds half of a surrogate pair. Remove it.")
    return text


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
