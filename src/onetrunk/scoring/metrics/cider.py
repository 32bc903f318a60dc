"""CIDEr-D, with document frequencies that are counted once, in the references of the data.

It is on a scale of 0 to 1, and so a tenth of what pycocoevalcap gives.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.measurement import Corpus, Measurement, Texts
from onetrunk.scoring.metrics.words import Ngram, count_ngrams, space_out

_ORDERS = (1, 2, 3, 4)
_SIGMA = 6  # words of difference in length

_CLITIC = regex.compile(r"(?<=\w)(?:n't|'(?:s|re|ve|ll|d|m))\b")
_WORD = regex.compile(
    r"\B'(?:s|re|ve|ll|d|m)\b|\w+(?:[-/']\w+|(?<=\d)[.,:]\d+)*"
    r"|(?!`)[\p{S}%&#*@/()\[\]{}]"  # COCO keeps brackets too
)


class _Vector(NamedTuple):
    weights: dict[Ngram, float]  # tf-idf
    norm: float


class Cider:
    def __init__(self, key: str, corpus: Corpus) -> None:
        self._corpus = corpus
        documents = map(_list_ngrams, corpus())
        first = next(documents, None)
        if all(document == first for document in documents):
            raise UsageError(
                f"{key}: cider weighs a word by how few rows' references have it, so it needs at "
                "least two rows whose references differ. Give it more rows, also among those that "
                "are held out, or use rougeL."
            )

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([self._score(*row) for row in rows])

    @cached_property
    def _frequencies(self) -> "_DocumentFrequencies":
        # On first use, so that neither a plan nor a process that does not score counts them.
        return _DocumentFrequencies(self._corpus)

    def _score(self, completion: str, references: Sequence[str]) -> float:
        words = tokenize(completion)
        vectors = self._to_vectors(words)
        return fmean(
            fmean(map(_clipped_cosine, vectors, self._to_vectors(theirs)))
            * math.exp(-((len(words) - len(theirs)) ** 2) / (2 * _SIGMA**2))
            for theirs in map(tokenize, references)
        )

    def _to_vectors(self, words: Sequence[str]) -> list[_Vector]:
        vectors = []
        for counts in (count_ngrams(words, n) for n in _ORDERS):
            weights = self._frequencies.weigh(counts)
            vectors.append(_Vector(weights, math.hypot(*weights.values())))
        return vectors


class _DocumentFrequencies:
    """In how many rows' references each n-gram is. By hash, as a large set has tens of millions."""

    def __init__(self, corpus: Corpus) -> None:
        rows = [np.fromiter(map(hash, _list_ngrams(row)), np.int64) for row in corpus()]
        self._rows = len(rows)
        hashes, counts = np.unique(np.concatenate(rows), return_counts=True)
        is_kept = counts > 1  # an n-gram that is in one row weighs the same as an unknown one
        is_kept[-1] = True  # so that there is always a place to look
        self._hashes, self._counts = hashes[is_kept], counts[is_kept]

    def weigh(self, counts: Counter[Ngram]) -> dict[Ngram, float]:
        hashes = np.fromiter(map(hash, counts), np.int64)
        at = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        frequencies = np.where(self._hashes[at] == hashes, self._counts[at], 1)
        weights = np.array(list(counts.values())) * np.log(self._rows / frequencies)
        return dict(zip(counts, weights.tolist(), strict=True))


def _clipped_cosine(ours: _Vector, theirs: _Vector) -> float:
    """Compare two vectors, so that an n-gram earns nothing beyond its count in the reference."""
    product = sum(min(ours.weights.get(ngram, 0), w) * w for ngram, w in theirs.weights.items())
    return product / (ours.norm * theirs.norm) if product else 0.0


def _list_ngrams(references: Sequence[str]) -> set[Ngram]:
    texts = map(tokenize, references)
    return {ngram for words in texts for n in _ORDERS for ngram in count_ngrams(words, n)}


def tokenize(text: str) -> list[str]:
    """Split much as COCO's Treebank tokenizer does: in lower case, and without punctuation."""
    plain = space_out(text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return _WORD.findall(_CLITIC.sub(r" \g<0>", plain))
