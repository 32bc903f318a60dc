"""BERTScore F1 against the best reference, by the bert-score package.

Its `BERTScorer` is not used. Under transformers 5 that fails on an empty text, and drops the space
that RoBERTa needs before the first word, which changes every score.
"""

import csv
import logging
from collections import defaultdict
from importlib.resources import files
from typing import Any

import torch
from bert_score.utils import bert_cos_score_idf, model2layers

from onetrunk.core.errors import UsageError
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.encoder import encoder_source, hollow_encoder, load_encoder
from onetrunk.scoring.metrics.measurement import EncoderMetric, Measurement, Texts

logger = logging.getLogger(__name__)

_DEFAULT_MODEL = "FacebookAI/roberta-large"
_BATCH_SIZE = 16  # it shares the device with the policy


class BertScore(EncoderMetric):
    def __init__(self, key: str, config: MetricConfig, device: torch.device) -> None:
        name = _DEFAULT_MODEL if config.model is None else config.model
        layer = _tuned_layer(key, name) if config.layer is None else config.layer
        self._key = key
        self._baseline = _english_baseline(key, name, layer) if config.rescale else 0.0
        self._name = name
        self._device = device
        self._tokenizer, self._config = encoder_source(key, name, layer)
        self.context = self._tokenizer.model_max_length
        self._warned = False

    def hollow(self) -> Any:
        return hollow_encoder(self._config)

    def load(self) -> None:
        self._model = load_encoder(self._key, self._name, self._config).to(self._device)

    def __call__(self, texts: Texts) -> Measurement:
        pairs = [
            (row, completion, reference)
            for row, completion in enumerate(texts.completions)
            if self._has_tokens(completion)
            for reference in texts.references[row]
            if self._has_tokens(reference)
        ]
        scores = defaultdict(list)
        if pairs:
            rows, completions, references = map(list, zip(*pairs, strict=True))
            for row, score in zip(rows, self._f1(completions, references), strict=True):
                scores[row].append(score)
        best = [max(scores[row], default=0.0) for row in range(len(texts.completions))]
        return Measurement.mean([(f1 - self._baseline) / (1 - self._baseline) for f1 in best])

    def _f1(self, completions: list[str], references: list[str]) -> list[float]:
        markers = {self._tokenizer.cls_token_id: 0.0, self._tokenizer.sep_token_id: 0.0}
        return bert_cos_score_idf(
            self._model,
            references,
            completions,
            self._tokenizer,
            idf_dict=defaultdict(lambda: 1.0, markers),
            batch_size=_BATCH_SIZE,
            device=self._model.device,
        )[:, 2].tolist()

    def _has_tokens(self, text: str) -> bool:
        length = len(self._tokenizer.encode(text.strip(), verbose=False))
        if length > (limit := self._tokenizer.model_max_length) and not self._warned:
            self._warned = True
            logger.warning(f"{self._key}: reads the first {limit} tokens of longer texts.")
        return length > self._tokenizer.num_special_tokens_to_add()


def _listed_name(name: str) -> str:
    """The package lists the older models without their owner."""
    return name if name in model2layers else name.rpartition("/")[2]


def _tuned_layer(key: str, name: str) -> int:
    if _listed_name(name) not in model2layers:
        raise UsageError(f"{key}.layer: bert-score has no default for {name!r}. Say which to read.")
    return model2layers[_listed_name(name)]


def _english_baseline(key: str, name: str, layer: int) -> float:
    """The mean F1 of unrelated sentences."""
    table = files("bert_score") / f"rescale_baseline/en/{_listed_name(name)}.tsv"
    for row in csv.DictReader(table.read_text().splitlines() if table.is_file() else []):
        if int(row["LAYER"]) == layer:
            return float(row["F"])
    raise UsageError(
        f"{key}.rescale: bert-score has no English baseline for layer {layer} of {name!r}. "
        "Remove the key."
    )
