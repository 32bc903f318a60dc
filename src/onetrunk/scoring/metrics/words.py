"""Finding the words of any script, for the metrics that count them."""

from unicodedata import normalize

import regex

from onetrunk.scoring.metrics.measurement import Measurement, Metric, Texts

# Scripts that put no space between words. U+30FC lengthens a vowel in both kinds of kana.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER = regex.compile(rf"(?=\p{{L}})[{_UNSPACED}]\p{{M}}*|\u3007")
# An apostrophe that Unicode counts as a letter, and the marks that make an emoji, are left out.
_WORD = regex.compile(r"(?:[[\p{L}\p{Nd}\u3007]--\u02bc][[\p{Mn}\p{Mc}]--\ufe0f]*)+", regex.V1)
_FOREIGN_PUNCTUATION = regex.compile(r"(?<!\d(?=.\d))[\p{P}--[\x00-\x7f\u2000-\u206f]]", regex.V1)


def find_words(text: str) -> list[str]:
    """Return the runs of letters and digits, in lower case."""
    return _WORD.findall(text.lower())


def without_foreign_punctuation(text: str) -> str:
    """Remove the punctuation that English does not use, except from within a number."""
    return _FOREIGN_PUNCTUATION.sub("", text)


def measure_by_words(metric: Metric, texts: Texts) -> Measurement:
    """Measure with each character of a script without spaces as a word of its own."""
    completions = list(map(_space_out, texts.completions))
    references = [list(map(_space_out, row)) for row in texts.references]
    return metric(Texts(completions, references, texts.lengths))


def _space_out(text: str) -> str:
    return _CHARACTER.sub(r" \g<0> ", normalize("NFC", text))
