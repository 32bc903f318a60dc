"""Finding the words and sentences of any script, for the metrics that count them."""

import re
from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize

import regex

from onetrunk.scoring.metrics.measurement import Measurement, Metric, Texts

Ngram = tuple[str, ...]

# Scripts that put no space between words. U+30FC lengthens a vowel in both kinds of kana.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER = regex.compile(rf"(?=\p{{L}})[{_UNSPACED}]\p{{M}}*|\u3007")
# An apostrophe that Unicode counts as a letter, and the marks that make an emoji, are left out.
_WORD = regex.compile(r"(?:[[\p{L}\p{Nd}\u3007]--\u02bc][[\p{Mn}\p{Mc}]--\ufe0f]*)+", regex.V1)
_FOREIGN_PUNCTUATION = regex.compile(r"(?<!\d(?=.\d))[\p{P}--[\x00-\x7f\u2000-\u206f]]", regex.V1)
# Common English words that other languages hardly have, and those that English writes with accents.
_ENGLISH = regex.compile(
    "the|and|of|with|that|this|these|from|she|they|you|your|their|his|were|been|have|would|not"
    "|what|which|who|when|how|there|about|said"
)
_LOANWORD = regex.compile(
    "(café|naïve(ly|té)?|résumé|cliché|fiancée?|façade|décor|entrée|protégée?|sauté(ed)?|purée"
    "|soufflé|exposé|touché|déjà|crêpe|jalapeño|piñata|pokémon)s?"
)
_SENTENCE_END = re.compile(r"""([.!?]["')\]\u2019\u201d]*)\s+""")
# The full stops, question and exclamation marks of East Asian, Indic, Arabic and other scripts.
_OTHER_SENTENCE_END = re.compile("[\u3002\uff01\uff1f\u0964\u061f\u06d4\u0589\u1362\u104b\u17d4]")


def is_english(completion: str, references: Sequence[str]) -> bool:
    """Tell whether these texts are English, in which any other letters are of names or loans."""
    words = find_words(" ".join(references))
    others = [word for word in words if not word.isascii()]
    if any(map(_ENGLISH.fullmatch, words)):
        return 2 * len(others) < len(words)
    return all(w.isascii() or _LOANWORD.fullmatch(w) for w in (*others, *find_words(completion)))


def find_words(text: str) -> list[str]:
    """Return the runs of letters and digits, in lower case."""
    return _WORD.findall(text.lower())


def count_ngrams(words: Sequence[str], n: int) -> Counter[Ngram]:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


def one_sentence_a_line(text: str, any_script: bool) -> str:
    # By a rule, since nltk would need a download to find sentences.
    text = _SENTENCE_END.sub("\\1\n", text)
    return _OTHER_SENTENCE_END.sub("\n", text) if any_script else text


def without_foreign_punctuation(text: str) -> str:
    """Remove the punctuation that English does not use, except from within a number."""
    return _FOREIGN_PUNCTUATION.sub("", text)


def measure_by_words(metric: Metric, texts: Texts) -> Measurement:
    """Measure with each character of a script without spaces as a word of its own."""
    completions = list(map(space_out, texts.completions))
    references = [list(map(space_out, row)) for row in texts.references]
    return metric(texts._replace(completions=completions, references=references))


def space_out(text: str) -> str:
    """Put spaces around each character of a script that has none between its words."""
    return _CHARACTER.sub(r" \g<0> ", normalize("NFC", text))
