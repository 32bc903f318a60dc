"""Supervised fine-tuning of a policy."""

import torch

from onetrunk.config.schema import Config
from onetrunk.data.demonstrations import DemonstrationEncoder
from onetrunk.data.examples import tokenised
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.panel import Panel
from onetrunk.evaluation.policies import PolicyEvaluator
from onetrunk.evaluation.result import Evaluation
from onetrunk.methods.sft import SFT
from onetrunk.model.config import ModelConfig
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.generator_footprint import GeneratorFootprint
from onetrunk.model.trunk import Needs
from onetrunk.rewards.scorer import Scorer
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Job
from onetrunk.trainees.policy import Policy
from onetrunk.training.offline import OfflineTraining


class SupervisedTraining(OfflineTraining):
    trainee: Policy

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        data = config.data
        rows, held_out = self._read("demonstrations")
        self._source = source = GeneratorSource(config.model)
        self._record_format(rows, source)
        self._learn_from(tokenised(rows, DemonstrationEncoder(data, source), data.cache), SFT())

        if held_out is not None:
            scorer = Scorer(config.rewards, [held_out], device) if config.rewards else None
            panel = Panel(config.evaluation.metrics, scorer, held_out, device)
            generation = config.evaluation_generation
            self._evaluator = PolicyEvaluator(
                held_out,
                panel,
                source,
                data,
                generation,
                config.run.seed,
                loss=True,
                samples=config.is_set("evaluation.generation"),
            )
            self.best = Best(config.evaluation, [*panel.figures, "loss"])
            self._model_users = panel.model_users

    def _job(self, model: ModelConfig) -> Job:
        job = Job(
            GeneratorFootprint(self._source, model, model.numerics(self.device)), self._batch()
        )
        return job if self.best is None else self._evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        self.trainee = Policy(self._source, Needs(), self.config.optimizer, budget)

    def _evaluate(self) -> Evaluation:
        return self._evaluator(self.trainee)

    def _keys_for_evaluation(self) -> list[str]:
        return [*super()._keys_for_evaluation(), "rewards"]
