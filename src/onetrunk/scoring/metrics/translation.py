"""BLEU, chrF and TER, by sacrebleu."""

import logging
from collections.abc import Sequence
from copy import copy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sacrebleu.metrics.base import Metric as Sacrebleu
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF
from sacrebleu.metrics.ter import TER
from sacrebleu.tokenizers.tokenizer_spm import SPM_MODELS
from sacrebleu.utils import SACREBLEU_DIR

from onetrunk.core.errors import UsageError, suggest
from onetrunk.scoring.metrics.measurement import Measurement, Metric, Texts

logger = logging.getLogger(__name__)

_EXTRAS = {"ja-mecab": "'sacrebleu[ja]'", "ko-mecab": "'sacrebleu[ko]'"}


def bleu(key: str, tokenize: str, lowercase: bool) -> Metric:
    of_corpus = _bleu_with_tokenizer(f"{key}.tokenize", tokenize)
    of_corpus.lowercase = lowercase
    of_sentence = copy(of_corpus)
    of_sentence.effective_order = True  # or a text under four words would always score 0
    return partial(_measure, of_corpus, of_sentence)


def chrf(word_order: int) -> Metric:
    scorer = CHRF(word_order=word_order)
    return partial(_measure, scorer, scorer)


def ter() -> Metric:
    scorer = TER()
    return partial(_measure, scorer, scorer)


def _measure(of_corpus: Sacrebleu, of_sentence: Sacrebleu, texts: Texts) -> Measurement:
    rows = zip(texts.completions, texts.references, strict=True)
    statistics = np.array([_statistics(of_corpus, *row) for row in rows], dtype=np.float64)
    per_sample = [_score(of_sentence, row) for row in statistics]
    return Measurement.of_sums(statistics, partial(_score, of_corpus), per_sample)


# chrF's scores do not carry their counts, so these two call the private methods that sacrebleu's
# own significance tests are built on.
def _statistics(scorer: Sacrebleu, completion: str, references: Sequence[str]) -> Any:
    return scorer._extract_corpus_statistics([completion], [[text] for text in references])[0]


def _score(scorer: Sacrebleu, statistics: np.ndarray) -> float:
    return scorer._compute_score_from_stats(statistics.tolist()).score / 100


def _bleu_with_tokenizer(key: str, name: str) -> BLEU:
    if name not in BLEU.TOKENIZERS:
        raise UsageError(f"{key}: sacrebleu has no {name!r}. {suggest(name, BLEU.TOKENIZERS)}")
    if name in SPM_MODELS:
        return _bleu_with_sentencepiece(key, name)
    try:
        return BLEU(tokenize=name)
    except RuntimeError as error:
        if name not in _EXTRAS:
            raise
        raise UsageError(f"{key}: {name} needs MeCab. Run: pip install {_EXTRAS[name]}") from error


def _bleu_with_sentencepiece(key: str, name: str) -> BLEU:
    if find_spec("sentencepiece") is None:
        raise UsageError(f"{key}: {name} needs a package. Run: pip install sentencepiece")
    url = SPM_MODELS[name]["url"]
    file = Path(SACREBLEU_DIR, "models", Path(url).name)
    if not file.exists():
        logger.warning(f"{key}: downloading the {name} tokenizer from {url}.")
    try:
        return BLEU(tokenize=name)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"{key}: cannot load {name} ({error}). Save {url} as {file}.") from error
