"""Measures of the completions alone: how long and how varied they are."""

from onetrunk.scoring.metrics.measurement import Measurement, Texts


def length(texts: Texts) -> Measurement:
    return Measurement.mean(texts.lengths)


def repetition(n: int, texts: Texts) -> Measurement:
    rows = (_ngrams(text, n) for text in texts.completions)
    return Measurement.mean([1 - len(set(row)) / len(row) if row else 0.0 for row in rows])


def distinct(n: int, texts: Texts) -> Measurement:
    """Has no statistics: a resample repeats rows, and so is always less varied."""
    ngrams = [ngram for text in texts.completions for ngram in _ngrams(text, n)]
    return Measurement(len(set(ngrams)) / max(len(ngrams), 1))


def _ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    words = text.lower().split()
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
