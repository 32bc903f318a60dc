"""ROUGE and METEOR, which match stemmed words against the best reference."""

import logging
import re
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

logger = logging.getLogger(__name__)

# Finding stems is most of the work in ROUGE and METEOR.
_STEMMER = SimpleNamespace(stem=lru_cache(maxsize=2**17)(PorterStemmer().stem))

_SENTENCE_END = re.compile(r"""([.!?]["')\]\u2019\u201d]*)\s+""")


def _one_sentence_a_line(text: str) -> str:
    # By a rule, since nltk would need a download to find sentences.
    return _SENTENCE_END.sub("\\1\n", text)


class Rouge:
    """ROUGE F1, by the rouge-score package."""

    def __init__(self, key: str, variant: str, stem: bool) -> None:
        self._key = key
        self._variant = variant
        self._tokenize = partial(tokenize, stemmer=_STEMMER if stem else None)
        # Given no tokenizer, the scorer logs through absl, which configures the root logger.
        self._scorer = RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=self._tokenize))
        self._warned = False

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([self._score(*row) for row in rows])

    def _score(self, completion: str, references: Sequence[str]) -> float:
        self._warn_if_unreadable(references)
        if self._variant == "rougeLsum":
            completion = _one_sentence_a_line(completion)
            references = [_one_sentence_a_line(text) for text in references]
        return self._scorer.score_multi(references, completion)[self._variant].fmeasure

    def _warn_if_unreadable(self, references: Sequence[str]) -> None:
        for text in references:
            if not self._warned and not self._tokenize(text):
                self._warned = True
                logger.warning(
                    f"{self._key}: ROUGE reads only a-z and 0-9, so nothing can match the "
                    f"reference {text!r:.60}. For other scripts, use chrf."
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
    sentences = _one_sentence_a_line(text).split("\n")
    return [word for line in sentences for word in word_tokenize(line, preserve_line=True)]
