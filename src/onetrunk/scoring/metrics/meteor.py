"""METEOR against the best reference, by nltk."""

from collections.abc import Sequence

from nltk.corpus import wordnet
from nltk.tokenize import word_tokenize
from nltk.translate.meteor_score import meteor_score

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.sentences import split_sentences
from onetrunk.scoring.metrics.stemming import STEMMER


class Meteor:
    def __init__(self, key: str) -> None:
        try:
            wordnet.synsets("word")  # nltk looks for the data on first use
        except LookupError as error:
            raise UsageError(
                f"{key}: meteor needs WordNet. Run: python -m nltk.downloader wordnet"
            ) from error

    def __call__(self, texts: Texts) -> Measurement:
        rows = zip(texts.completions, texts.references, strict=True)
        return Measurement.mean([_score(*row) for row in rows])


def _score(completion: str, references: Sequence[str]) -> float:
    return meteor_score(
        map(_words, references), _words(completion), stemmer=STEMMER, wordnet=wordnet
    )


def _words(text: str) -> list[str]:
    # Left to find the sentences itself, nltk would need its punkt data as well.
    sentences = split_sentences(text)
    return [word for line in sentences for word in word_tokenize(line, preserve_line=True)]
