"""ROUGE and METEOR, which match stemmed words against the best reference."""

import logging
from collections.abc import Sequence
from functools import lru_cache, partial
from types import SimpleNamespace

from nltk.corpus import wordnet
from nltk.stem.porter import PorterStemmer
from nltk.tokenize import word_tokenize
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenize import tokenize

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.words import find_words, is_english, one_sentence_a_line

logger = logging.getLogger(__name__)

# Finding stems is most of the work in ROUGE and METEOR.
_STEMMER = SimpleNamespace(stem=lru_cache(maxsize=2**17)(PorterStemmer().stem))


def _tokenize(text: str, stemmer: SimpleNamespace | None) -> list[str]:
    """Split as rouge-score does, but keep the words that it would drop or break up."""
    words = ([w] if not w.isascii() else tokenize(w, stemmer) for w in find_words(text))
    return [token for tokens in words for token in tokens]


class Rouge:
    """ROUGE F1, by the rouge-score package."""

    def __init__(self, key: str, variant: str, stem: bool, is_legacy: bool = False) -> None:
        self._key = key
        self._variant = variant
        self._is_legacy = is_legacy
        stemmer = _STEMMER if stem else None
        # Given no tokenizer, the scorer logs through absl, which configures the root logger.
        self._for_english, self._for_any_script = (
            RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=partial(f, stemmer=stemmer)))
            for f in (tokenize, _tokenize)
        )
        self._warned = False

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([self._score(*row) for row in rows])

    def _score(self, completion: str, references: Sequence[str]) -> float:
        self._warn_if_unreadable(references)
        if self._variant == "rougeLsum":
            completion, *references = map(self._split_sentences, (completion, *references))
        is_plain = self._is_legacy or is_english(completion, references)
        scorer = self._for_english if is_plain else self._for_any_script
        return scorer.score_multi(references, completion)[self._variant].fmeasure

    def _split_sentences(self, text: str) -> str:
        return one_sentence_a_line(text, any_script=not self._is_legacy)

    def _warn_if_unreadable(self, references: Sequence[str]) -> None:
        for text in references:
            if not self._warned and not (tokenize if self._is_legacy else _tokenize)(text, None):
                self._warned = True
                logger.warning(
                    f"{self._key}: ROUGE finds no word in the reference {text!r:.60}, so nothing "
                    "can match it. For symbols, use chrf."
                )


class Meteor:
    """METEOR, by nltk."""

    def __init__(self, key: str) -> None:
        try:
            wordnet.synsets("word")  # nltk looks for the data on first use
        except LookupError as error:
            raise UsageError(
                f"{key}: meteor needs WordNet. Run: python -m nltk.downloader wordnet"
            ) from error

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([_meteor_score(*row) for row in rows])


def _meteor_score(completion: str, references: Sequence[str]) -> float:
    return meteor_score(
        map(_words, references), _words(completion), stemmer=_STEMMER, wordnet=wordnet
    )


def _words(text: str) -> list[str]:
    sentences = one_sentence_a_line(text, any_script=False).split("\n")
    return [word for line in sentences for word in word_tokenize(line, preserve_line=True)]
