"""A reward model that is being trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from onetrunk.data.config import TextFormat
from onetrunk.data.judged import PairEncoder
from onetrunk.model.centring import centred_weights, using
from onetrunk.model.classifier import Classifying, readable_length
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint import ReaderFootprint
from onetrunk.model.reward_model import BackboneSource, RewardModel
from onetrunk.ops.precision import Numerics
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.engine import Engine
from onetrunk.types import PerSequence, Text


def pair_encoder(source: BackboneSource, form: TextFormat, *, keep_ties: bool) -> PairEncoder:
    context = readable_length(source.config, source.tokenizer)
    return PairEncoder(form, source.tokenizer, context, source.check_ids, keep_ties)


def judge_footprint(
    source: BackboneSource, training: ModelConfig | None, numerics: Numerics
) -> ReaderFootprint:
    hollow = source.hollow_as(AutoModelForSequenceClassification)
    return ReaderFootprint("model.precision", hollow, training, numerics)


class Judge:
    def __init__(
        self,
        source: BackboneSource,
        optimizer: OptimizerConfig,
        budget: Budget,
    ) -> None:
        job = budget.forecast.job
        self.numerics = job.model.numerics
        self._reward_model = RewardModel(source, self.numerics, trains=job.batch is not None)
        self.network = self._reward_model.network
        self.engine = Engine(self.network, optimizer, self.numerics, budget)
        self.budget = budget
        self.model: Any = self._reward_model.model
        self.tokenizer = source.tokenizer
        self.fast_paths: dict[str, bool] = {}

    def scores(self, texts: Sequence[Text]) -> PerSequence:
        return self._outputs(texts)[:, 0]

    def centring(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        """The output weights under which these texts average 0."""
        score = partial(self.budget.attempt, "scoring", partial(self._outputs, texts))
        return centred_weights(self._reward_model.output, score)

    @contextmanager
    def centred(self, centring: dict[str, Tensor]) -> Iterator[None]:
        with using(self._reward_model.output, centring):
            yield

    def save(self, folder: Path) -> None:
        self._reward_model.save(folder)

    def save_skeleton(self, folder: Path) -> None:
        """What the trained weights can be loaded into, so without their adapters merged."""
        self._reward_model.save(folder, merge=False)

    def _outputs(self, texts: Sequence[Text]) -> Tensor:
        ids = [text.prompt for text in texts]
        return self.engine.forward(Classifying(ids, self.budget.plan.micro_batch_tokens))
