"""A reward model that is being trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from torch import Tensor
from transformers import AutoModelForSequenceClassification

from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import PerSequence, Text
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.classifier_inputs import PairEncoder
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import LoadedModel
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.microbatches import ModelRunner
from onetrunk.engine.splitting import assign_evenly, stack_in_order
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint.base import ReaderFootprint
from onetrunk.model.loading.weights import Held
from onetrunk.model.network.classifier import (
    Classifier,
    ClassifierPass,
    CompletionScorePass,
    readable_length,
)
from onetrunk.model.network.reward_model import BackboneSource, RewardModel, centred_weights, using


def pair_encoder(source: BackboneSource, form: TextFormat, *, keep_ties: bool) -> PairEncoder:
    context = readable_length(source.config, source.tokenizer)
    return PairEncoder(form, source.tokenizer, context, source.check_ids, keep_ties)


def reward_model_footprint(
    source: BackboneSource, training: ModelConfig | None, numerics: Numerics
) -> ReaderFootprint:
    hollow = source.hollow_as(AutoModelForSequenceClassification)
    return ReaderFootprint(
        "model.precision", hollow, training, source.as_stored(numerics, training)
    )


class RewardModelRunner(ModelRunner):
    network: Classifier

    def __init__(self, source: BackboneSource, optimizer: OptimizerConfig, budget: Budget) -> None:
        super().__init__(budget, source)
        trains, shares = self.job.batch is not None, self.plan.share_prompts
        build = partial(RewardModel, source, trains=trains, shares=shares)
        self._loaded = LoadedModel(build, self.numerics, budget.plan.is_sharded, source.is_given)
        self._reward_model = self._loaded.built
        self.network = self._reward_model.network
        self.engine = self._loaded.engine(optimizer, budget)
        self.model = self._reward_model.model

    @property
    def fast_paths(self) -> dict[str, bool]:
        return self._reward_model.fast_paths | self.engine.fast_paths

    @property
    def learners(self) -> list[Classifier]:
        return [self.network]

    def scores(self, texts: Sequence[Text]) -> PerSequence:
        """Score one micro-batch, with gradients."""
        if self.network.prefixes is not None:
            return self.engine.forward(CompletionScorePass(texts))[:, 0]
        ids, tokens = [text.ids for text in texts], self.plan.micro_batch_tokens
        calls = len(self.network.batches(ids, tokens))
        if self.plan.is_sharded:
            calls = max(ranks.all_gather_int(calls))
        return self.engine.forward(ClassifierPass(ids, tokens, calls))[:, 0]

    def outputs(self, texts: Sequence[Text]) -> Tensor:
        """Compute the outputs for any number of texts, which the ranks divide."""

        def run(indices: list[int]) -> Tensor:
            ids = [texts[index].ids for index in indices]
            return self.engine.forward(ClassifierPass(ids, self.plan.micro_batch_tokens))

        shares = assign_evenly([text.length for text in texts])
        return stack_in_order(self.engine.weight_store.read(self.budget, "scoring", shares, run))

    def centring(self, texts: Sequence[Text]) -> dict[str, Tensor]:
        """Compute the output weights under which these texts average 0."""
        output = self._reward_model.output
        return centred_weights(output, self._output_weights(), partial(self.outputs, texts))

    @contextmanager
    def centred(self, centring: dict[str, Tensor]) -> Iterator[None]:
        with using(self._output_weights(), centring):
            yield

    def save(self, folder: Path, is_skeleton: bool = False) -> None:
        weights = self.engine.weight_store.weights()
        self._loaded.on_rank_zero(weights, lambda model: model.save(folder, merge=not is_skeleton))

    def _output_weights(self) -> dict[str, Held]:
        named = self._reward_model.output.named_parameters()
        return {name: self.engine.weight_store.held(weight) for name, weight in named}
