"""Zero-shot SummaC: how far an NLI model finds each sentence of a completion in the source."""

from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean

import regex
import torch
from torch import Tensor

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.measurement import Measurement, Texts
from onetrunk.scoring.metrics.pairs import Pair, PairMetric
from onetrunk.scoring.metrics.words import find_words, one_sentence_a_line

_DEFAULT_MODEL = "FacebookAI/roberta-large-mnli"

# How the names of the two classes begin, in NLI and in fact checking.
_ENTAILS, _CONTRADICTS = ("entail", "support"), ("contradict", "refute")

# A stop that ends no sentence: of an initial, of a common abbreviation or of a list's number.
_INNER_STOP = regex.compile(
    r"(\b(?:(?!I)\p{Lu}|[Mm]rs?|Ms|[Dd]r|Prof|St|Jr|Sr|Gen|Gov|Sen|Rep|vs|e\.g|i\.e|[ap]\.m|u\.[sk])\."
    r"|^ *\d+\.) +",
    regex.MULTILINE,
)


class SummaC(PairMetric):
    title = "SummaC"

    def __init__(self, key: str, config: MetricConfig, device: torch.device) -> None:
        super().__init__(key, config.model or _DEFAULT_MODEL, device)
        self._entails = self._find_class(_ENTAILS, "Choose an NLI model whose config names them.")
        self._contradicts = None
        if config.contradiction is not False:
            self._contradicts = self._find_class(_CONTRADICTS, f"Set {key}.contradiction to false.")

    def __call__(self, texts: Texts) -> Measurement:
        rows = [
            (split_sentences(source), split_sentences(completion))
            for source, completion in zip(texts.sources, texts.completions, strict=True)
        ]
        verdicts = self._read(pair for row in rows for pair in product(*row))
        return Measurement.mean(
            [
                fmean([self._score(premises, claim, verdicts) for claim in claims] or [0])
                for premises, claims in rows
            ]
        )

    def _score(
        self, premises: Sequence[str], claim: str, verdicts: Mapping[Pair, list[float]]
    ) -> float:
        entailment = max(verdicts[premise, claim][self._entails] for premise in premises)
        if self._contradicts is None:
            return entailment
        contradiction = max(verdicts[premise, claim][self._contradicts] for premise in premises)
        return (1 + entailment - contradiction) / 2  # the paper's difference, on a scale of 0 to 1

    def _to_outputs(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def _find_class(self, beginnings: tuple[str, ...], remedy: str) -> int:
        labels = self._config.id2label
        for index, label in labels.items():
            if label.lower().startswith(beginnings):
                return index
        raise UsageError(
            f"{self._key}.model: none of the classes of {self._name!r} says that a text "
            f"{beginnings[0]}s another: they are {', '.join(labels.values()):.80}. {remedy}"
        )


def split_sentences(text: str) -> list[str]:
    # A control character stands in for the spaces at which the text is not to be split.
    lines = one_sentence_a_line(_INNER_STOP.sub("\\1\0", text), any_script=True).split("\n")
    return [line.replace("\0", " ").strip() for line in lines if find_words(line)]
