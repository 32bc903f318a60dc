"""BERTScore F1 against the best reference, by the bert-score package.

Its `BERTScorer` is not used. Under transformers 5 that fails on an empty text, and drops the space
that RoBERTa needs before the first word, which changes every score.
"""

import csv
from collections import defaultdict
from copy import deepcopy
from importlib.resources import files
from typing import Any

import torch
import torch.nn.functional as F
from bert_score.utils import bert_cos_score_idf, model2layers
from torch import Tensor
from transformers import AutoConfig, AutoModel, GPT2Tokenizer, RobertaTokenizer

from onetrunk.core.errors import UsageError
from onetrunk.engine.memory.budget import Budget
from onetrunk.model.loading import hub
from onetrunk.model.patches.libraries import without_load_report
from onetrunk.scoring.metrics.config import MetricConfig
from onetrunk.scoring.metrics.encoders import EncoderMetric, announce_download
from onetrunk.scoring.metrics.measurement import Measurement, Texts

_DEFAULT_MODEL = "FacebookAI/roberta-large"
_BATCH_SIZE = 16  # it shares the device with the policy


class BertScore(EncoderMetric):
    def __init__(
        self, key: str, config: MetricConfig, device: torch.device, is_legacy: bool
    ) -> None:
        name = _DEFAULT_MODEL if config.model is None else config.model
        layer = _default_layer(key, name) if config.layer is None else config.layer
        self._key = key
        self._baseline = _english_baseline(key, name, layer) if config.rescale else 0.0
        self._name = name
        self._device = device
        self._tokenizer, self._config = encoder_source(key, name, layer)
        self.context = self._tokenizer.model_max_length
        self._is_legacy = is_legacy  # it then reads only the start of a long text

    def hollow(self) -> Any:
        config = deepcopy(self._config)
        with torch.device("meta"):
            model = AutoModel.from_config(config, dtype=torch.float32, **hub.UNTRUSTING)
        if config.is_encoder_decoder:
            model = model.get_encoder()
            model.config.is_encoder_decoder = False
        return model

    def load(self, _budget: Budget) -> None:
        key, name, config = f"{self._key}.model", self._name, self._config
        announce_download(self._key, name, "BERTScore")
        with hub.loading(key, name, can_trust=False), without_load_report():
            options = hub.UNTRUSTING | hub.NO_HUB_KERNELS
            model, report = AutoModel.from_pretrained(
                name, config=config, dtype=torch.float32, output_loading_info=True, **options
            )
        # A masked language model is saved without a pooler, which BERTScore does not read.
        if missing := sorted(part for part in report["missing_keys"] if "pooler" not in part):
            raise UsageError(
                f"{key}: {name!r} has no weights for {missing[0]}. Choose another model."
            )
        self._model = (model.get_encoder() if config.is_encoder_decoder else model).to(self._device)

    def __call__(self, texts: Texts) -> Measurement:
        pairs = [
            (row, completion, reference)
            for row, completion in enumerate(texts.completions)
            if self._has_tokens(completion)
            for reference in texts.references[row]
            if self._has_tokens(reference)
        ]
        scores = defaultdict(list)
        short = []
        for row, completion, reference in pairs:
            if self._is_long(completion) or self._is_long(reference):
                scores[row].append(self._f1_in_windows(completion, reference))
            else:
                short.append((row, completion, reference))
        if short:
            rows, completions, references = map(list, zip(*short, strict=True))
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

    def _f1_in_windows(self, completion: str, reference: str) -> float:
        """Match all tokens of two texts, of which the encoder reads a context at a time."""
        (ours, are_our_words), (theirs, are_their_words) = map(self._embed, (completion, reference))
        similarity = ours @ theirs.T
        precision = similarity.amax(1)[are_our_words].mean()
        recall = similarity.amax(0)[are_their_words].mean()
        return (2 * precision * recall / (precision + recall)).item()

    @torch.no_grad()
    def _embed(self, text: str) -> tuple[Tensor, Tensor]:
        """Return each token's unit vector, and whether it is part of the text."""
        options = {"truncation": True, "return_overflowing_tokens": True}
        windows = self._tokenizer(text.strip(), max_length=self.context, **options)["input_ids"]
        ids = [torch.tensor(window, device=self._device) for window in windows]
        states = torch.cat([self._model(window[None])[0][0] for window in ids])
        markers = (self._tokenizer.cls_token_id, self._tokenizer.sep_token_id)
        are_words = [token not in markers for window in windows for token in window]
        return F.normalize(states, dim=-1), torch.tensor(are_words, device=self._device)

    def _is_long(self, text: str) -> bool:
        return not self._is_legacy and self._count_tokens(text) > self.context

    def _has_tokens(self, text: str) -> bool:
        return self._count_tokens(text) > self._tokenizer.num_special_tokens_to_add()

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text.strip(), verbose=False))


def _listed_name(name: str) -> str:
    """Return bert-score's name for a model. It lists the older ones without their owner."""
    return name if name in model2layers else name.rpartition("/")[2]


def _default_layer(key: str, name: str) -> int:
    if _listed_name(name) not in model2layers:
        raise UsageError(f"{key}.layer: bert-score has no default for {name!r}. Say which to read.")
    return model2layers[_listed_name(name)]


def _english_baseline(key: str, name: str, layer: int) -> float:
    """Look up the mean F1 of unrelated sentences."""
    table = files("bert_score") / f"rescale_baseline/en/{_listed_name(name)}.tsv"
    for row in csv.DictReader(table.read_text().splitlines() if table.is_file() else []):
        if int(row["LAYER"]) == layer:
            return float(row["F"])
    raise UsageError(
        f"{key}.rescale: bert-score has no English baseline for layer {layer} of {name!r}. "
        "Remove the key."
    )


def encoder_source(key: str, name: str, layer: int) -> tuple[Any, Any]:
    """Load the tokenizer, and the config of a model whose output is that of `layer`."""
    with hub.loading(f"{key}.model", name, can_trust=False):
        config = AutoConfig.from_pretrained(name, **hub.UNTRUSTING)
        if layer > (layers := config.num_hidden_layers):
            raise UsageError(f"{key}.layer: {name!r} has only {layers} layers. Choose a lower one.")
        config.num_hidden_layers = layer
    return _load_tokenizer(f"{key}.model", name, config), config


def _load_tokenizer(key: str, name: str, config: Any) -> Any:
    tokenizer = hub.load_tokenizer(key, name, can_trust=False)
    if isinstance(tokenizer, GPT2Tokenizer | RobertaTokenizer):
        tokenizer = hub.load_tokenizer(key, name, can_trust=False, add_prefix_space=True)
    if tokenizer.pad_token is None:
        raise UsageError(f"{key}: {name!r} has no pad token. Choose an encoder such as RoBERTa.")
    context = hub.context_length(config, "encoder") or 2**31
    if tokenizer.model_max_length > context:
        tokenizer.model_max_length = context - 2  # RoBERTa's first two positions are not for text
    return tokenizer
