"""A Hugging Face sequence classifier as a reward. It reads text, with its own tokenizer."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from onetrunk import hub
from onetrunk.data.examples import Notes
from onetrunk.data.judged import PROMPT_CUT, JudgedEncoder
from onetrunk.data.stored_format import StoredFormat
from onetrunk.errors import UsageError, suggest
from onetrunk.model.classifier import Classifier, readable_length
from onetrunk.model.kernels import use_fast_kernels
from onetrunk.rewards.config import ClassifierRewardConfig
from onetrunk.rewards.references import require_references
from onetrunk.rewards.samples import Samples
from onetrunk.rows.table import Rows, references_of

logger = logging.getLogger(__name__)


class ClassifierReward:
    def __init__(
        self,
        key: str,
        config: ClassifierRewardConfig,
        datasets: Sequence[Rows],
        device: torch.device,
        batch_tokens: int,
    ) -> None:
        name = hub.model_folder(config.model)
        with hub.loading(f"{key}.model", name):
            model_config = AutoConfig.from_pretrained(name)
        self._key = key
        self._batch_tokens = batch_tokens
        self._subtracts_reference = config.subtract_reference
        self._label = _label_index(f"{key}.label", config.label, model_config.id2label)
        self._is_multi_label = model_config.problem_type == "multi_label_classification"
        tokenizer = hub.load_tokenizer(f"{key}.model", name)
        self._form = form = _text_format(key, config, tokenizer)
        self._encoder = JudgedEncoder(form, tokenizer, readable_length(model_config, tokenizer))
        # A prompt that is cut as in training is no news.
        self._noted: Notes = {PROMPT_CUT} if form.max_prompt_tokens else set()
        for rows in datasets:
            if absent := set(self._encoder.template.fields) - rows.columns:
                raise UsageError(
                    f"{key}: its template needs a column {min(absent)!r}, which {rows.key} lacks."
                )
            if config.subtract_reference:
                require_references(f"{key}.subtract_reference", rows)
        model, _ = hub.load_weights(f"{key}.model", AutoModelForSequenceClassification, name)
        use_fast_kernels(model)
        self._classifier = Classifier(key, model.to(device).requires_grad_(False))

    @torch.no_grad()
    def __call__(self, samples: Samples) -> Tensor:
        rows, completions = list(samples.rows), samples.completions
        if self._subtracts_reference:
            rows, completions = rows * 2, completions + [references_of(row)[0] for row in rows]
        notes: Notes = set()
        texts = [
            tuple(self._encoder.ids(*self._form.as_in_training(row, completion), notes))
            for row, completion in zip(rows, completions, strict=True)
        ]
        for note in sorted(notes - self._noted):
            logger.warning(f"{self._key}: {note.format('some')}, so the rest is not scored.")
        self._noted |= notes
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}  # each is read once
        logits = self._classifier.logits([list(text) for text in places], self._batch_tokens)
        scores = self._score(logits)[[places[text] for text in texts]]
        return torch.sub(*scores.chunk(2)) if self._subtracts_reference else scores

    def _score(self, logits: Tensor) -> Tensor:
        if self._label is None:
            return logits[:, 0]
        probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(-1)
        return probabilities[:, self._label]


def _text_format(key: str, config: ClassifierRewardConfig, tokenizer: Any) -> StoredFormat:
    stored = StoredFormat.kept_by(tokenizer)
    if stored is None:
        # The completion is what is being judged, so the prompt loses what is furthest from it.
        return StoredFormat(template=config.template, truncate="start")
    if config.template not in (None, stored.template):
        raise UsageError(
            f"{key}.template: this reward model reads text as in its training, with the template "
            f"{stored.template!r}. Remove the key."
        )
    return stored


def _label_index(key: str, label: str | int | None, labels: dict[int, str]) -> int | None:
    if len(labels) == 1:
        if label is not None:
            raise UsageError(
                f"{key}: the model has one output, which is the score. Remove the key."
            )
        return None
    if label is None:
        raise UsageError(f"{key}: say which class to reward: {', '.join(labels.values())}.")
    indices: dict[str | int, int] = {form: i for i in labels for form in (i, str(i))}
    indices |= {name: index for index, name in labels.items()}
    if label in indices:
        return indices[label]
    raise UsageError(f"{key}: the model has no {label!r}. {suggest(str(label), labels.values())}")
