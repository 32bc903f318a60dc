"""A Hugging Face sequence classifier as a reward. It reads text, with its own tokenizer."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from onetrunk.core.errors import UsageError, suggest
from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.core.types import Ids
from onetrunk.data.columns.table import Rows, references_of
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.classifier_inputs import PROMPT_CUT, ClassifierEncoder
from onetrunk.data.tokens.conversation import CHAT_COLUMNS
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.data.tokens.tokenise import Notes
from onetrunk.engine import ranks
from onetrunk.engine.frozen import FrozenModel
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.engine.splitting import assign_evenly, stack_in_order
from onetrunk.model.footprint.base import ReaderFootprint
from onetrunk.model.loading.source import ModelSource
from onetrunk.model.loading.trainable import without_wrapper
from onetrunk.model.network.classifier import Classifier, ClassifierPass, readable_length
from onetrunk.model.network.reward_model import prepare_classifier
from onetrunk.scoring.rewards.config import ClassifierRewardConfig
from onetrunk.scoring.rewards.samples import Samples, require_references

logger = logging.getLogger(__name__)


class _Built(NamedTuple):
    network: Classifier


class ClassifierReward:
    """Scores text with a classifier. It is checked when built, and ready after `load`."""

    def __init__(
        self,
        key: str,
        config: ClassifierRewardConfig,
        datasets: Sequence[Rows],
        device: torch.device,
        run_format: TextFormat | None = None,
    ) -> None:
        self._source = ModelSource(config.settings, f"{key}.model")
        model_config, tokenizer = self._source.config, self._source.tokenizer
        self._key = key
        self._config = config
        self._model = FrozenModel[_Built](key, config, self._source, device)
        self.is_divided, self.runs_elsewhere = self._model.is_divided, self._model.runs_elsewhere
        self._label = _label_index(f"{key}.label", config.label, model_config.id2label)
        self._is_multi_label = model_config.problem_type == "multi_label_classification"
        run_format = run_format or TextFormat()
        self._reads_whole = run_format.format_version > 1  # an earlier run goes on as it began
        self._form = form = _text_format(key, config, tokenizer, run_format)
        self._as_in_training = partial(
            self._form.as_in_training, has_chat_template=bool(tokenizer.chat_template)
        )
        self._context = readable_length(model_config, tokenizer)
        self._encoder = ClassifierEncoder(form, tokenizer, self._context, self._reads_whole)
        # A prompt that is cut as in training is no news.
        self._noted: Notes = {PROMPT_CUT} if form.max_prompt_tokens else set()
        for rows in datasets:
            if absent := set(self._encoder.template.fields) - rows.columns:
                raise UsageError(
                    f"{key}: its template needs a column {min(absent)!r}, which {rows.key} lacks."
                )
            if config.subtract_reference:
                require_references(f"{key}.subtract_reference", rows)
                self._check_references(rows)
            self._check_chats(rows)
        self._prompt_tokens = max(map(self._longest_prompt, datasets), default=0)

    @property
    def columns(self) -> list[str]:
        """The columns that it reads beside the prompt."""
        names = [*self._encoder.template.fields, *["references"] * self._config.subtract_reference]
        return [name for name in dict.fromkeys(names) if name != "prompt"]

    @property
    def optional_columns(self) -> list[str]:
        """The columns that it reads where a row has them."""
        names = CHAT_COLUMNS if self._form.format_version > 1 else ()
        return [name for name in names if name not in self.columns]

    def scorer_footprints(self, precision: Precision) -> list[ScorerFootprint]:
        numerics = self._model.numerics(precision)
        hollow = self._source.hollow_as(AutoModelForSequenceClassification)
        footprint = ReaderFootprint(f"{self._key}.precision", hollow, None, numerics)
        can_move, prompt = self._model.can_move, self._prompt_tokens
        return [ScorerFootprint(footprint, self._context, numerics.device, can_move, prompt)]

    def load(self, budget: Budget, precision: Precision, is_legacy: bool = False) -> None:
        """Load the weights. For a run that `is_legacy`, it scores as in the first release."""
        self._budget = budget
        self._model.load(partial(self._build, is_legacy), budget, precision)

    @property
    def _classifier(self) -> Classifier:
        return self._model.built.network

    def _build(self, is_legacy: bool, numerics: Numerics) -> _Built:
        loaded, _ = self._source.load_as(AutoModelForSequenceClassification, numerics)
        model = without_wrapper(loaded)
        prepare_classifier(model, None, numerics)
        return _Built(Classifier(self._key, model, numerics.tolerance, is_legacy))

    def _check_chats(self, rows: Rows) -> None:
        for index, row in enumerate(rows if self._source.tokenizer.chat_template else ()):
            try:
                if "prompt" in row:
                    self._encoder.check_chat(self._as_in_training(row, "")[0])
            except UsageError as error:
                raise UsageError(f"{self._key} cannot read {rows.place(index)}: {error}") from error

    def _check_references(self, rows: Rows) -> None:
        for index, row in enumerate(rows):
            reference = references_of(row)[0]
            try:
                if "prompt" in row and 2 * len(reference.encode(errors="replace")) > self._context:
                    self._encoder.ids(*self._as_in_training(row, reference), set())
            except UsageError as error:
                raise UsageError(f"{self._key} cannot read {rows.place(index)}: {error}") from error

    def require_room(self, new_tokens: int) -> None:
        if self._reads_whole and new_tokens >= self._context:
            raise UsageError(
                f"{self._key}: the model reads {self._context} tokens with the prompt, and "
                f"generation.max_new_tokens is {new_tokens}, so it could not score a whole "
                "response. Lower that, or use a model with a longer context."
            )

    def _longest_prompt(self, rows: Rows) -> int:
        """Count the tokens of the data's longest prompt by characters, before the policy's cut."""
        names = {"prompt", *self._encoder.template.fields}
        row = max(rows, key=lambda row: sum(len(str(row.get(name))) for name in names))
        if "prompt" not in row:  # evaluation refuses plain text, and says why
            return 0
        return len(self._encoder.ids(*self._as_in_training(row, ""), set()))

    @torch.no_grad()
    def __call__(self, samples: Samples) -> Tensor:
        rows, completions = list(samples.rows), samples.completions
        if self._config.subtract_reference:
            rows, completions = rows * 2, completions + [references_of(row)[0] for row in rows]
        notes: Notes = set()

        def encode() -> list[tuple[int, ...]]:
            try:
                return [
                    tuple(self._encoder.ids(*self._as_in_training(row, completion), notes))
                    for row, completion in zip(rows, completions, strict=True)
                ]
            except UsageError as error:
                raise UsageError(f"{self._key}: {error}") from error

        # An error that all processes share lets them save the run.
        texts = ranks.on_rank_zero(encode) if self.is_divided else encode()
        for note in sorted(notes - self._noted):
            logger.warning(f"{self._key}: {note.format('some')}, so the rest is not scored.")
        self._noted |= notes
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}  # each is read once
        logits = self._logits(list(map(list, places)))
        scores = self._score(logits)[[places[text] for text in texts]]
        return torch.sub(*scores.chunk(2)) if self._config.subtract_reference else scores

    def _logits(self, texts: list[Ids]) -> Tensor:
        def of(rows: Sequence[int]) -> Tensor:
            own = [texts[row] for row in rows]
            return self._classifier(ClassifierPass(own, self._budget.plan.micro_batch_tokens))

        return stack_in_order(self._model.read(assign_evenly(list(map(len, texts))), of))

    def _score(self, logits: Tensor) -> Tensor:
        if self._label is None:
            return logits[:, 0]
        probabilities = logits.sigmoid() if self._is_multi_label else logits.softmax(-1)
        return probabilities[:, self._label]


def _text_format(
    key: str, config: ClassifierRewardConfig, tokenizer: Any, run: TextFormat
) -> StoredFormat:
    stored = StoredFormat.kept_by(tokenizer)
    if stored is None:
        # The completion is what is being judged, so the prompt loses what is furthest from it.
        return StoredFormat(
            template=config.template,
            truncate="start",
            date=run.date,
            format_version=run.format_version,
        )
    if config.template not in (None, stored.template):
        raise UsageError(
            f"{key}.template: this reward model reads text as in its training, with the template "
            f"{stored.template!r}. Remove the key."
        )
    keys = stored.prompting_keys() if stored.format_version > 1 else {}
    return stored.model_copy(update=keys | {"date": stored.date or run.date})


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
