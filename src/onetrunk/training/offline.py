"""Learning from given examples: SFT, DPO, KTO, ILQL and reward models."""

import math
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from onetrunk.config.schema import Config
from onetrunk.core.ops.randomness import Stream, permutation
from onetrunk.core.types import Example, Metrics, Outputs, Sequences, Terms
from onetrunk.data.columns.held_out import without_bad_rows
from onetrunk.data.columns.reading import HeldOutPurpose, Purpose
from onetrunk.data.columns.table import Rows
from onetrunk.data.order import rows_for_step
from onetrunk.data.tokens.demonstrations import (
    DemonstrationEncoder,
    LabelledEncoder,
    PreferenceEncoder,
    RewardedEncoder,
)
from onetrunk.data.tokens.table import TokenTable
from onetrunk.engine import ranks
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import Job, Texts
from onetrunk.engine.microbatches import GradientAccumulator, take_targets
from onetrunk.engine.policy import Policy
from onetrunk.engine.ranks.tokens import tokenise_once
from onetrunk.engine.reward_model import RewardModelRunner, pair_encoder, reward_model_footprint
from onetrunk.methods.base import OfflineConfig, Targets
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFT
from onetrunk.model.config import ModelConfig
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.network.reward_model import BackboneSource, write_zero_point
from onetrunk.model.network.trunk import Roles
from onetrunk.scoring.evaluation.offline import FIGURES, LossEvaluator, RewardModelEvaluator
from onetrunk.scoring.evaluation.policies import PolicyEvaluator
from onetrunk.scoring.evaluation.result import Best, Evaluation
from onetrunk.scoring.evaluation.scorers import EvalScorers
from onetrunk.scoring.rewards.scorer import Scorer
from onetrunk.training.base import StepResult, Training

_SIDES = {"chosen": 1, "both": 2, "none": 0}


class _Batch(NamedTuple):
    examples: list[Example]
    rows: Rows  # that they came from


class OfflineTraining(Training):
    def _learn_from(self, rows: Rows, examples: TokenTable) -> None:
        settings = self.config.method
        assert isinstance(settings, OfflineConfig)
        self._rows = rows
        self._needs_reference = settings.needs_reference
        self._examples = examples
        self._method = settings.build(rows.select(examples.row_indices.tolist()))
        self._steps_an_epoch = math.ceil(len(examples) / self.config.method.batch_size)
        run = self.config.run
        by_epochs = math.ceil((run.epochs or 1) * self._steps_an_epoch)
        self.steps = (
            min(run.steps, by_epochs) if run.steps and run.epochs else run.steps or by_epochs
        )

    @property
    def epoch(self) -> float:
        return self.step / self._steps_an_epoch

    def _describe_batch(self, shares_prompts: bool) -> Texts:
        examples = self._examples
        size = min(self.config.method.batch_size, len(examples))
        piece = len(self._method.pieces([examples[0]])[0])
        samples = examples.most_texts if shares_prompts else 1
        return Texts(size * examples.most_texts, examples.extent, piece, samples)

    def sample(self) -> _Batch:
        config, examples = self.config, self._examples
        size, seed = config.method.batch_size, config.run.seed
        # In the data's order, so that a loss which relates rows depends on the batch alone.
        indices = sorted(rows_for_step(len(examples), size, seed, self.step + 1))
        rows = self._rows.select(examples.row_indices[indices].tolist())
        return _Batch([examples[index] for index in indices], rows)

    def score(self, batch: _Batch) -> Targets:
        with self.clock.timing("reference" if self._needs_reference else "update"):
            return self._method.targets(self.runner, batch.examples, batch.rows)

    def update(self, batch: _Batch, scored: Targets) -> StepResult:
        step, lr, examples = self.step + 1, self.next_lr(), batch.examples
        with self.clock.timing("update"):
            logged = self.runner.engine.gather(partial(self._accumulate, examples, scored))
        with self.clock.timing("update"), self._changing():
            norm = self.runner.engine.step(lr)
            skipped = int(not math.isfinite(norm))
            self._count_step(1 - skipped, skipped)
            if not skipped:
                self._after_update()
        metrics = {"step": step, **logged, "grad_norm": norm, "skipped_updates": skipped}
        metrics |= {"lr": lr, "epoch": self.epoch}
        return StepResult(metrics, sum(text.length for texts in examples for text in texts), [])

    def _after_update(self) -> None:
        pass

    @torch.enable_grad()
    def _accumulate(self, batch: list[Example], targets: Targets) -> Metrics:
        pieces = self._method.pieces(batch)
        gradient = GradientAccumulator(self.runner, pieces, self._method.divisor(batch))

        def terms_of(part: list[int]) -> Terms:
            return self._terms([pieces[at] for at in part], take_targets(targets, part), gradient)

        return gradient.gather(terms_of)

    def _terms(
        self, pieces: list[Example], targets: Targets, gradient: GradientAccumulator
    ) -> Terms:
        return self._method.terms(self.runner, pieces, targets)


class SupervisedTraining(OfflineTraining):
    """Runs SFT. Subclasses change the kind of rows, the models and the held-out metrics."""

    runner: Policy
    _purpose: Purpose = "demonstrations"
    _encoding: type[DemonstrationEncoder] = DemonstrationEncoder
    _if_judged: HeldOutPurpose = "judged"  # what held-out rows need where responses are scored
    _has_q_heads = False
    _figures: tuple[str, ...] = ("loss",)  # of held-out rows that are like those of training

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        is_judged = bool(config.rewards or config.evaluation.metrics)
        self._source = source = GeneratorSource(config.model)
        held_out_purpose = self._if_judged if is_judged else None
        rows, held_out = self._read_data(source, self._purpose, held_out_purpose)
        data = self.config.data
        encoder = self._encoding(data, source)
        examples = tokenise_once(rows, encoder, data.cache)
        self._learn_from(rows, examples)
        self._loss_evaluator = None
        if held_out is None:
            return

        imitates = held_out.purpose == "demonstrations"
        holds_out_prompts = held_out.purpose == "prompts" or (
            is_judged and self._if_judged == "prompts"
        )
        is_labelled = self._purpose == "labelled"
        judged = without_bad_rows(held_out) if is_judged and is_labelled else held_out
        scorer = Scorer(config.rewards, [judged], device, data) if config.rewards else None
        eval_scorers = EvalScorers(config.evaluation.metrics, scorer, judged, device)
        self._evaluator = PolicyEvaluator(
            judged,
            eval_scorers,
            source,
            data,
            config.evaluation_generation,
            config.run.seed,
            loss=imitates,
            samples=config.is_set("evaluation.generation"),
            config=config.evaluation,
        )
        if not (imitates or holds_out_prompts):
            table = tokenise_once(held_out, encoder, data.cache)
            self._loss_evaluator = LossEvaluator(held_out, table, self._method)
        figures = [*eval_scorers.figures, *(() if holds_out_prompts else self._figures)]
        self.best = Best(config.evaluation, figures)
        self._scorer_models = [*eval_scorers.scorer_models]

    @property
    def _roles(self) -> Roles:
        return Roles(reference=self._needs_reference, q_heads=self._has_q_heads)

    def _job(self, model: ModelConfig) -> Job:
        numerics, roles = model.numerics(self.device), self._roles
        policy = GeneratorFootprint(self._source, model, numerics, roles.q_heads)
        batch = self._describe_batch(shares_prompts=self._purpose != "demonstrations")
        job = Job(policy, batch, reference=policy.reference if roles.reference else None)
        job = job if self.best is None else self._evaluator.added_to(job)
        return job if self._loss_evaluator is None else self._loss_evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        self.runner = Policy(self._source, self._roles, self.config.optimizer, budget)

    def _terms(
        self, pieces: list[Example], targets: Targets, gradient: GradientAccumulator
    ) -> Terms:
        method = self._method
        if type(method) is not SFT:  # whose loss alone is known to be a sum over tokens
            return super()._terms(pieces, targets, gradient)
        sequences = Sequences.of_texts([text for (text,) in pieces], self.runner.device)

        def loss(outputs: Outputs) -> Terms:
            return method.terms_of(outputs.logprobs, sequences.mask)

        return self.runner.compute_terms(sequences, 1.0, loss, gradient.weigh)[1]

    def _evaluate(self) -> Evaluation:
        evaluation = self._evaluator(self.runner)
        if self._loss_evaluator is None:
            return evaluation
        found = evaluation.measurements | self._loss_evaluator(self.runner)
        return replace(evaluation, measurements=found)

    def _evaluation_keys(self) -> list[str]:
        return [*super()._evaluation_keys(), "rewards"]


class PreferenceTraining(SupervisedTraining):
    _purpose = "pairs"
    _encoding = PreferenceEncoder
    _figures = ("loss", "accuracy", "margin", "chosen_score", "rejected_score")


class LabelTraining(SupervisedTraining):
    _purpose = "labelled"
    _encoding = LabelledEncoder
    _figures = ("loss", "accuracy", "margin")


class QTraining(SupervisedTraining):
    _purpose = "rewarded"
    _encoding = RewardedEncoder
    _if_judged = "prompts"  # its loss says little
    _has_q_heads = True
    _figures = ("loss", "q_loss", "value_loss", "cql_loss", "policy_loss")

    def __init__(self, config: Config, method: ILQLConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._settings = method

    def _after_update(self) -> None:
        if self.step % self._settings.target_sync_every == 0:
            self.runner.sync_q_targets(self._settings.target_rate)


class RewardTraining(OfflineTraining):
    runner: RewardModelRunner

    def __init__(self, config: Config, method: RewardModellingConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._source = source = BackboneSource(config.model)
        rows, held_out = self._read_data(source, "pairs")
        data = self.config.data
        pairs = tokenise_once(rows, pair_encoder(source, data, keep_ties=False), data.cache)
        self._learn_from(rows, pairs)
        drawn = permutation(len(pairs), config.run.seed, Stream.CENTRING)[: method.zero_point_pairs]
        self._zero_point = [t for index in drawn for t in pairs[index][: _SIDES[method.zero_point]]]
        self._centrings: dict[int, dict[str, Tensor]] = {}
        if held_out is not None:
            self._evaluator = RewardModelEvaluator(held_out, source, data, data.cache)
            self.best = Best(config.evaluation, list(FIGURES))

    def _job(self, model: ModelConfig) -> Job:
        footprint = reward_model_footprint(self._source, model, model.numerics(self.device))
        job = Job(footprint, self._describe_batch(self._source.is_causal), saves_merged=True)
        return job if self.best is None else self._evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        self.runner = RewardModelRunner(self._source, self.config.optimizer, budget)

    def _evaluate(self) -> Evaluation:
        with self._centring():
            return self._evaluator(self.runner)

    def save(self, folder: Path) -> None:
        with self._centring():
            super().save(folder)

    def save_shared(self, folder: Path) -> None:
        super().save_shared(folder)
        ranks.on_rank_zero(lambda: write_zero_point(folder, self._zero_point))

    def _centring(self) -> AbstractContextManager[None]:
        """Centre the scores for the block only, so that evaluating and saving change nothing."""
        if self.step not in self._centrings:
            centring = self.runner.centring(self._zero_point) if self._zero_point else {}
            self._centrings = {self.step: centring}
        return self.runner.centred(self._centrings[self.step])
