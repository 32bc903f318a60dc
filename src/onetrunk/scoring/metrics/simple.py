"""Metrics that need no package: matching answers, length, repetition and variety."""

import re
import string
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from onetrunk.data.sources.decimals import NumberOrList
from onetrunk.scoring.metrics.measurement import Measurement, Texts

_SIGN = r"(?<![\w)-])-(?=[$€£]?\.?\d)"  # not the hyphen of 10-5 or of covid-19
_LEADING_POINT = r"(?<![\w.])\.(?=\d)"
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_MARK = f"[{re.escape(string.punctuation)}]"
_PUNCTUATION = re.compile(rf"(?P<in_number>{_SIGN}|{_LEADING_POINT}|(?<=\d){_MARK}(?=\d))|{_MARK}")
_ARTICLE = re.compile(r"\b(a|an|the)\b")
_NUMBER = re.compile(
    rf"(?:(?P<sign>{_SIGN})[$€£]?)?"
    rf"(?P<digits>(?:\d+(?:\.\d+)?|{_LEADING_POINT}\d+)(?:e[-+]?\d{{1,3}}\b)?)"
    r"(?:/(?P<denominator>\d+(?:\.\d+)?))?"
)


def exact_match(clean: Callable[[str], str], texts: Texts) -> Measurement:
    def words(text: str) -> list[str]:
        return _normalise(clean(text)) or text.split()

    rows = zip(texts.completions, texts.references, strict=True)
    matches = [words(text) in map(words, answers) for text, answers in rows]
    return Measurement.mean(matches)


def numeric_match(texts: Texts) -> Measurement:
    rows = zip(texts.completions, texts.references, strict=True)
    matches = [last_number(text) in {*map(last_number, answers)} - {None} for text, answers in rows]
    return Measurement.mean(matches)


def _plain(text: str) -> str:
    return _THOUSANDS_COMMA.sub("", text.lower().replace("\N{MINUS SIGN}", "-"))


def _normalise(text: str) -> list[str]:
    """Normalise as SQuAD does, but keep the punctuation that gives a number its value."""
    bare = _PUNCTUATION.sub(r"\g<in_number>", _plain(text))
    # An answer such as "A" or "+" must not vanish, or saying nothing would match it.
    return _ARTICLE.sub(" ", bare).split() or bare.split() or text.split()


def last_number(text: str) -> Fraction | None:
    if isinstance(text, NumberOrList):  # this metric asks for the number
        text = text.replace(",", ".")
    if not (numbers := _NUMBER.findall(_plain(text))):
        return None
    sign, digits, denominator = numbers[-1]
    # By way of Decimal, which has no limit on the number of digits.
    divisor = Fraction(Decimal(denominator or 1))
    return Fraction(Decimal(sign + digits)) / divisor if divisor else None


def length(texts: Texts) -> Measurement:
    return Measurement.mean(texts.lengths)


def repetition(n: int, texts: Texts) -> Measurement:
    rows = (_ngrams(text, n) for text in texts.completions)
    return Measurement.mean([1 - len(set(row)) / len(row) if row else 0.0 for row in rows])


def distinct(n: int, texts: Texts) -> Measurement:
    """Measure the share of distinct n-grams. It has no interval, as resamples repeat rows."""
    ngrams = [ngram for text in texts.completions for ngram in _ngrams(text, n)]
    return Measurement(len(set(ngrams)) / max(len(ngrams), 1))


def _ngrams(text: str, n: int) -> list[tuple[str, ...]]:
    words = text.lower().split()
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
