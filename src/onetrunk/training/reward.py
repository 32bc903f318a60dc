"""Training a reward model on pairs."""

from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor

from onetrunk import ranks
from onetrunk.config.schema import Config
from onetrunk.data.examples import tokenised
from onetrunk.evaluation.best import Best
from onetrunk.evaluation.judges import FIGURES, JudgeEvaluator
from onetrunk.evaluation.result import Evaluation
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.model.centring import write_zero_point
from onetrunk.model.config import ModelConfig
from onetrunk.model.reward_model import BackboneSource
from onetrunk.ops.randomness import Stream, permutation
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.job import Job
from onetrunk.trainees.judge import Judge, judge_footprint, pair_encoder
from onetrunk.training.offline import OfflineTraining

_SIDES = {"chosen": 1, "both": 2, "none": 0}


class RewardTraining(OfflineTraining):
    trainee: Judge

    def __init__(self, config: Config, method: RewardModellingConfig, device: torch.device) -> None:
        super().__init__(config, device)
        data = config.data
        rows, held_out = self._read("pairs")
        self._source = source = BackboneSource(config.model)
        self._record_format(rows, source)
        pairs = tokenised(rows, pair_encoder(source, data, keep_ties=False), data.cache)
        self._learn_from(rows, pairs)
        drawn = permutation(len(pairs), config.run.seed, Stream.CENTRING)[: method.zero_point_pairs]
        self._zero_point = [t for index in drawn for t in pairs[index][: _SIDES[method.zero_point]]]
        self._centrings: dict[int, dict[str, Tensor]] = {}
        if held_out is not None:
            self._evaluator = JudgeEvaluator(held_out, source, data, data.cache)
            self.best = Best(config.evaluation, list(FIGURES))

    def _job(self, model: ModelConfig) -> Job:
        footprint = judge_footprint(self._source, model, model.numerics(self.device))
        job = Job(footprint, self._batch(self._source.is_causal), saves_merged=True)
        return job if self.best is None else self._evaluator.added_to(job)

    def _load(self, budget: Budget) -> None:
        self.trainee = Judge(self._source, self.config.optimizer, budget)

    def _evaluate(self) -> Evaluation:
        with self._centred():
            return self._evaluator(self.trainee)

    def save(self, folder: Path) -> None:
        with self._centred():
            super().save(folder)

    def save_shared(self, folder: Path) -> None:
        super().save_shared(folder)
        ranks.by_first(lambda: write_zero_point(folder, self._zero_point))

    def _centred(self) -> AbstractContextManager[None]:
        """Training itself stays uncentred, so that evaluating and saving do not change it."""
        if self.step not in self._centrings:
            centring = self.trainee.centring(self._zero_point) if self._zero_point else {}
            self._centrings = {self.step: centring}
        return self.trainee.centred(self._centrings[self.step])
