"""Whether a completion gives the same answer as any of its references."""

import logging
import re
import string
from decimal import Decimal
from fractions import Fraction

from onetrunk.scoring.metrics.measurement import Measurement, Texts

logger = logging.getLogger(__name__)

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


def exact_match(texts: Texts) -> Measurement:
    rows = zip(texts.completions, texts.references, strict=True)
    return Measurement.mean([_normal(text) in map(_normal, answers) for text, answers in rows])


class NumericMatch:
    def __init__(self, key: str) -> None:
        self._key = key
        self._warned = False

    def __call__(self, texts: Texts) -> Measurement:
        matches = []
        for completion, references in zip(texts.completions, texts.references, strict=True):
            answers = {_last_number(text) for text in references} - {None}
            if not answers and not self._warned:
                self._warned = True
                logger.warning(
                    f"{self._key}: there is no number in the reference {references[0]!r:.60}, "
                    "so nothing can match it."
                )
            matches.append(_last_number(completion) in answers)
        return Measurement.mean(matches)


def _plain(text: str) -> str:
    return _THOUSANDS_COMMA.sub("", text.lower().replace("\N{MINUS SIGN}", "-"))


def _normal(text: str) -> list[str]:
    """SQuAD's normal form, but for the punctuation that gives a number its value."""
    bare = _PUNCTUATION.sub(r"\g<in_number>", _plain(text))
    # An answer such as "A" or "+" must not vanish, or saying nothing would match it.
    return _ARTICLE.sub(" ", bare).split() or bare.split() or text.split()


def _last_number(text: str) -> Fraction | None:
    if not (numbers := _NUMBER.findall(_plain(text))):
        return None
    sign, digits, denominator = numbers[-1]
    # By way of Decimal, which has no limit on the number of digits.
    divisor = Fraction(Decimal(denominator or 1))
    return Fraction(Decimal(sign + digits)) / divisor if divisor else None
