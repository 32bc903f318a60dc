"""ROUGE F1 against the best reference, by the rouge-score package."""

import logging
from collections.abc import Sequence

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenize import tokenize

from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.sentences import split_sentences
from onetrunk.scoring.metrics.stemming import STEMMER

logger = logging.getLogger(__name__)


class _Tokenizer:
    """The package's default, with cached stems."""

    def __init__(self, stem: bool) -> None:
        self._stemmer = STEMMER if stem else None

    def tokenize(self, text: str) -> list[str]:
        return tokenize(text, self._stemmer)


class Rouge:
    def __init__(self, key: str, variant: str, stem: bool) -> None:
        self._key = key
        self._variant = variant
        self._tokenizer = _Tokenizer(stem)
        # Given no tokenizer, the scorer logs through absl, which configures the root logger.
        self._scorer = RougeScorer([variant], tokenizer=self._tokenizer)
        self._warned = False

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([self._score(*row) for row in rows])

    def _score(self, completion: str, references: Sequence[str]) -> float:
        self._warn_if_unreadable(references)
        if self._variant == "rougeLsum":
            completion = _sentence_per_line(completion)
            references = [_sentence_per_line(text) for text in references]
        return self._scorer.score_multi(references, completion)[self._variant].fmeasure

    def _warn_if_unreadable(self, references: Sequence[str]) -> None:
        for text in references:
            if not self._warned and not self._tokenizer.tokenize(text):
                self._warned = True
                logger.warning(
                    f"{self._key}: ROUGE reads only a-z and 0-9, so nothing can match the "
                    f"reference {text!r:.60}. For other scripts, use chrf."
                )


def _sentence_per_line(text: str) -> str:
    return "\n".join(split_sentences(text))
