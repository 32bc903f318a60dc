"""Encoding each distinct word once, for tokenizers whose tokens cannot span words."""

import re
from array import array
from typing import Any

from tokenizers.normalizers import NFC

from onetrunk.core.types import Ids

_SPACE_AFTER_WHITESPACE = re.compile(r"\s ")  # how those are grouped depends on what follows
_PROBE = "of the 12 34 , . (a) it's 'tis A B é 語 語 \na -x = \u2039 + 😀 😀"
_LONGEST_MEAN_WORD = 20  # characters; beyond that, words seldom recur
_MOST_WORDS = 2**19
_CHECK_EVERY = 256  # texts


class WordCache:
    """Gives the ids of a `tokenizers` backend, which spends most of its time on finding words."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._first_words, self._later_words = _Words(backend, ""), _Words(backend, " ")
        self._is_exact = _splits_at_spaces(backend)

    def encode(self, texts: list[str], wrapped: bool) -> list[Ids]:
        """Encode texts, with the special tokens around each if `wrapped`."""
        if self._is_exact and len(texts) >= _CHECK_EVERY:
            found = self._encode_by_words(texts, wrapped)
            self._is_exact = found[::_CHECK_EVERY] == self._encode(texts[::_CHECK_EVERY], wrapped)
            if self._is_exact:
                return found
        return self._encode(texts, wrapped)

    def _encode_by_words(self, texts: list[str], wrapped: bool) -> list[Ids]:
        sample = self._backend.encode("a", add_special_tokens=wrapped)
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        before, after = _pack(sample.ids[: own[0]]), _pack(sample.ids[own[-1] + 1 :])
        irregular = [text for text in texts if not _has_plain_words(text)]
        whole = dict(zip(irregular, self._encode(irregular, wrapped), strict=True))

        def join_words(text: str) -> Ids:
            first, *later = text.split(" ")
            rest = b"".join(map(self._later_words.__getitem__, later))
            return array("i", before + self._first_words[first] + rest + after).tolist()

        return [whole[text] if text in whole else join_words(text) for text in texts]

    def _encode(self, texts: list[str], wrapped: bool) -> list[Ids]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=wrapped)
        return [encoding.ids for encoding in encodings]


class _Words(dict[str, bytes]):
    """The ids of each word after `prefix`. As bytes, they are small and quick to join."""

    def __init__(self, backend: Any, prefix: str) -> None:
        self._backend, self._prefix = backend, prefix

    def __missing__(self, word: str) -> bytes:
        if len(self) >= _MOST_WORDS:
            self.clear()
        (encoding,) = self._backend.encode_batch_fast(
            [self._prefix + word], add_special_tokens=False
        )
        return self.setdefault(word, _pack(encoding.ids))


def _pack(ids: Ids) -> bytes:
    return array("i", ids).tobytes()


def _has_plain_words(text: str) -> bool:
    if len(text) > _LONGEST_MEAN_WORD * (text.count(" ") + 1):
        return False
    return "  " not in text if text.isprintable() else not _SPACE_AFTER_WHITESPACE.search(text)


def _splits_at_spaces(backend: Any) -> bool:
    """Tell whether a backend is byte-level BPE in which each space starts a new piece."""
    splitter, added = backend.pre_tokenizer, backend.get_added_tokens_decoder().values()
    if "ByteLevel" not in repr(splitter) or getattr(backend.model, "dropout", None):
        return False
    if not isinstance(backend.normalizer, NFC | None):
        return False
    if any(token.rstrip or (" " in token.content and token.content.strip()) for token in added):
        return False
    words = re.split("(?= )", _PROBE)
    pieces = (piece for word in words for piece, _ in splitter.pre_tokenize_str(word))
    is_alike = list(pieces) == [piece for piece, _ in splitter.pre_tokenize_str(_PROBE)]
    return is_alike and bool(backend.encode("a", add_special_tokens=False).ids)
