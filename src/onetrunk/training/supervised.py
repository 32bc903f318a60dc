"""Training a policy on given responses: SFT, DPO and ILQL."""

from dataclasses import replace

import torch

from onetrunk.config.schema import Config
from onetrunk.data.compared import PreferenceEncoder, RewardedEncoder
from onetrunk.data.demonstrations import DemonstrationEncoder
from onetrunk.data.examples import tokenised
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.losses import LossEvaluator
from onetrunk.evaluation.panel import Panel
from onetrunk.evaluation.policies import PolicyEvaluator
from onetrunk.evaluation.result import Evaluation
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.model.config import ModelConfig
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.model.trunk import Needs
from onetrunk.rewards.scorer import Scorer
from onetrunk.rows.reading import HeldOutPurpose, Purpose
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Job
from onetrunk.trainees.policy import Policy
from onetrunk.training.offline import OfflineTraining


class SupervisedTraining(OfflineTraining):
    """SFT as it stands. The others change the rows, the method and what is held out."""

    trainee: Policy
    _purpose: Purpose = "demonstrations"
    _encoding: type[DemonstrationEncoder] = DemonstrationEncoder
    _if_judged: HeldOutPurpose = "judged"  # what held-out rows need where responses are scored
    _needs = Needs()
    _figures: tuple[str, ...] = ("loss",)  # of held-out rows that are like those of training

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        data = config.data
        is_judged = bool(config.rewards or config.evaluation.metrics)
        rows, held_out = self._read(self._purpose, self._if_judged if is_judged else None)
        self._source = source = GeneratorSource(config.model)
        self._record_format(rows, source)
        encoder = self._encoding(data, source)
        examples = tokenised(rows, encoder, data.cache)
        self._learn_from(rows, examples)
        self._loss_evaluator = None
        if held_out is None:
            return

        imitates = held_out.purpose == "demonstrations"
        holds_out_prompts = held_out.purpose == "prompts" or (
            is_judged and self._if_judged == "prompts"
        )
        scorer = Scorer(config.rewards, [held_out], device) if config.rewards else None
        panel = Panel(config.evaluation.metrics, scorer, held_out, device)
        self._evaluator = PolicyEvaluator(
            held_out,
            panel,
            source,
            data,
            config.evaluation_generation,
            config.run.seed,
            loss=imitates,
            samples=config.is_set("evaluation.generation"),
        )
        if not (imitates or holds_out_prompts):
            table = tokenised(held_out, encoder, data.cache)
            self._loss_evaluator = LossEvaluator(held_out, table, self._method)
        figures = [*panel.figures, *(() if holds_out_prompts else self._figures)]
        self.best = Best(config.evaluation, figures)
        self._model_users = panel.model_users

    def _job(self, model: ModelConfig) -> Job:
        numerics, needs = model.numerics(self.device), self._needs
        policy = GeneratorFootprint(self._source, model, numerics, needs.q_heads)
        batch = self._batch(shares_prompts=self._purpose != "demonstrations")
        job = Job(policy, batch, reference=policy.reference * needs.reference)
        job = job if self.best is None else self._evaluator.added_to(job)
        return job if self._loss_evaluator is None else self._loss_evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        self.trainee = Policy(self._source, self._needs, self.config.optimizer, budget)

    def _evaluate(self) -> Evaluation:
        evaluation = self._evaluator(self.trainee)
        if self._loss_evaluator is None:
            return evaluation
        found = evaluation.measurements | self._loss_evaluator(self.trainee)
        return replace(evaluation, measurements=found)

    def _keys_for_evaluation(self) -> list[str]:
        return [*super()._keys_for_evaluation(), "rewards"]


class PreferenceTraining(SupervisedTraining):
    _purpose = "pairs"
    _encoding = PreferenceEncoder
    _needs = Needs(reference=True)
    _figures = ("loss", "accuracy", "margin", "chosen_score", "rejected_score")
    _targets_phase = "reference"


class QTraining(SupervisedTraining):
    _purpose = "rewarded"
    _encoding = RewardedEncoder
    _if_judged = "prompts"  # its loss says little
    _needs = Needs(q_heads=True)
    _figures = ("loss", "q_loss", "value_loss", "cql_loss", "policy_loss")

    def __init__(self, config: Config, method: ILQLConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._settings = method

    def _after_update(self) -> None:
        if self.step % self._settings.target_sync_every == 0:
            self.trainee.sync_q_targets(self._settings.target_rate)
