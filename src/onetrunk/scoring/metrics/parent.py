"""PARENT, which compares a completion with its references and with the table that it describes."""

import math
from collections.abc import Sequence
from statistics import fmean

from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.sources import Table
from onetrunk.scoring.metrics.words import Ngram, count_ngrams, space_out

Words = Sequence[str]

_ORDERS = (1, 2, 3, 4)
_FLOOR = 1e-5  # takes the place of a zero that would wipe out a geometric mean

_TOKENIZER = Tokenizer13a()


def parent(texts: Texts) -> Measurement:
    rows = zip(texts.completions, texts.references, texts.sources, strict=True)
    return Measurement.mean([_score(*row) for row in rows])


def _score(completion: str, references: Sequence[str], table: Table) -> float:
    words = _tokenize(completion)
    known = {word for value in table.values for word in _tokenize(value)}
    cells = [cell for cell in map(_tokenize, table.to_mention) if cell]
    return max(_f1(words, _tokenize(reference), known, cells) for reference in references)


def _f1(words: Words, reference: Words, known: set[str], cells: Sequence[Words]) -> float:
    precisions, recalls = zip(*(_match(words, reference, known, n) for n in _ORDERS), strict=True)
    precision = _geometric_mean(precisions)
    of_reference, of_table = _geometric_mean(recalls) or _FLOOR, _coverage(cells, words) or _FLOOR
    trust = _coverage(cells, reference)  # the more it leaves out, the more the table counts
    recall = of_reference**trust * of_table ** (1 - trust)
    return 2 * precision * recall / (precision + recall)


def _match(words: Words, reference: Words, known: set[str], n: int) -> tuple[float, float]:
    """Return the precision and the recall of n-grams.

    Precision forgives what the reference lacks as far as the table has its words, and recall asks
    for the reference's n-grams only as far as the table has theirs.
    """

    def support(ngram: Ngram) -> float:
        return sum(word in known for word in ngram) / n

    ours, theirs = count_ngrams(words, n), count_ngrams(reference, n)
    common = ours & theirs
    extra, found, wanted = (
        sum(count * support(ngram) for ngram, count in counts.items())
        for counts in (ours - common, common, theirs)
    )
    return (common.total() + extra) / max(ours.total(), 1), found / wanted if wanted else 1.0


def _geometric_mean(by_order: Sequence[float]) -> float:
    unigrams, *longer = by_order
    return math.prod([unigrams, *(value or _FLOOR for value in longer)]) ** (1 / len(by_order))


def _coverage(cells: Sequence[Words], words: Words) -> float:
    return fmean([_longest_common_subsequence(cell, words) / len(cell) for cell in cells] or [0])


def _longest_common_subsequence(one: Words, other: Words) -> int:
    lengths = [0] * (len(other) + 1)
    for word in one:
        above, lengths = lengths, [0]
        for at, theirs in enumerate(other):
            lengths.append(above[at] + 1 if word == theirs else max(above[at + 1], lengths[at]))
    return lengths[-1]


def _tokenize(text: str) -> list[str]:
    return _TOKENIZER(space_out(text).lower()).split()
