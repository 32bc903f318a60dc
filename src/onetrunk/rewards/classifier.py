"""A Hugging Face sequence classifier as a reward. It reads text, with its own tokenizer."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForSequenceClassification

from onetrunk import hub
from onetrunk.errors import UsageError, suggest
from onetrunk.ops.batching import pad, token_batches
from onetrunk.ops.precision import relative_tolerance
from onetrunk.rewards.config import ClassifierRewardConfig
from onetrunk.rewards.samples import Samples
from onetrunk.template import Template
from onetrunk.types import Ids, Messages

logger = logging.getLogger(__name__)


class ClassifierReward:
    def __init__(
        self, key: str, config: ClassifierRewardConfig, device: torch.device, batch_tokens: int
    ) -> None:
        name = hub.model_folder(config.model)
        with hub.loading(f"{key}.model", name):
            model_config = AutoConfig.from_pretrained(name)
        self._key = key
        self._label = _label_index(f"{key}.label", config.label, model_config.id2label)
        self._template = Template(config.template or "{prompt}{completion}")
        self._tokenizer = hub.load_tokenizer(f"{key}.model", name)
        self._tokenizer.truncation_side = "left"  # the completion is what is being judged
        self._uses_chat_template = self._tokenizer.chat_template and config.template is None
        self._warned = False
        self._model = hub.load_weights(f"{key}.model", AutoModelForSequenceClassification, name)
        self._model.to(device).requires_grad_(False)
        self._limit = min(self._tokenizer.model_max_length, _positions(self._model))
        self._pad_id = getattr(model_config.get_text_config(), "pad_token_id", None)
        self._batch_tokens = batch_tokens if self._ignores_padding() else 1

    def __call__(self, samples: Samples) -> Tensor:
        rows = zip(samples.rows, samples.completions, strict=True)
        texts = [self._encode(row["prompt"], completion) for row, completion in rows]
        scores = torch.empty(len(texts), device=self._model.device)
        for batch in token_batches([len(ids) for ids in texts], self._batch_tokens):
            scores[batch] = self._score(self._logits([texts[index] for index in batch]))
        return scores

    def _text(self, prompt: str | Messages, completion: str) -> tuple[str, bool]:
        """What the model reads, and whether that already holds its special tokens."""
        if not isinstance(prompt, str):
            chat = _answered(prompt, completion)
            if self._uses_chat_template:
                return str(self._tokenizer.apply_chat_template(chat, tokenize=False)), True
            prompt = "".join(f"{turn['content']}\n" for turn in chat[:-1])
            completion = chat[-1]["content"]
        return self._template.fill({"prompt": prompt, "completion": completion}), False

    def _encode(self, prompt: str | Messages, completion: str) -> Ids:
        text, has_markers = self._text(prompt, completion)
        options: dict[str, Any] = {"add_special_tokens": not has_markers, "verbose": False}
        ids = self._tokenizer.encode(text, **options)
        if len(ids) > self._limit:
            if not self._warned:
                logger.warning(f"{self._key}: reads the last {self._limit} tokens of longer texts.")
            self._warned = True
            ids = self._tokenizer.encode(text, truncation=True, max_length=self._limit, **options)
        return ids or [self._tokenizer.eos_token_id or 0]  # a model needs one position to read

    @torch.no_grad()
    def _logits(self, texts: list[Ids]) -> Tensor:
        filler = self._pad_id
        if filler is None:
            # Decoders read the last token that is not the pad id, so borrow an id that ends no row.
            filler = min(set(range(len(texts) + 1)) - {ids[-1] for ids in texts})
            self._model.config.get_text_config().pad_token_id = filler
        ids, mask = pad(texts, self._model.device, filler=filler)
        return self._model(input_ids=ids, attention_mask=mask).logits.float()

    def _score(self, logits: Tensor) -> Tensor:
        if self._label is None:
            return logits[:, 0]
        if self._model.config.problem_type == "multi_label_classification":
            return logits[:, self._label].sigmoid()
        return logits.softmax(-1)[:, self._label]

    def _ignores_padding(self) -> bool:
        short, long = self._encode("a", " b"), self._encode("a b c d", " e f g h")
        alone, padded = self._logits([short])[0], self._logits([short, long])[0]
        tolerance = relative_tolerance(alone.device) * (1 + alone.abs().max())
        if (alone - padded).abs().max() <= tolerance:
            return True
        logger.warning(f"{self._key}: padding changes its scores, so it reads one text at a time.")
        return False


def _positions(model: Any) -> int:
    context = hub.context_length(model.config, "encoder") or 2**31
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return context - table.padding_idx - 1  # RoBERTa counts from after its pad id
    return context


def _answered(prompt: Messages, completion: str) -> Messages:
    if prompt[-1]["role"] == "assistant":
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + completion}]
    return [*prompt, {"role": "assistant", "content": completion}]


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
