"""Evaluating a reward model on pairs, beside what length alone achieves."""

from dataclasses import replace

import torch

from onetrunk.data.columns.table import Rows
from onetrunk.data.config import TextFormat
from onetrunk.engine.memory.job import Job, Texts
from onetrunk.engine.ranks.tokens import tokenise_once
from onetrunk.engine.reward_model import RewardModelRunner, pair_encoder
from onetrunk.methods.base import won
from onetrunk.methods.reward import RewardModelling
from onetrunk.model.network.reward_model import BackboneSource
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

FIGURES = ("accuracy", "loss", "margin")  # those by which one model is better than another


class RewardModelEvaluator:
    def __init__(self, rows: Rows, source: BackboneSource, form: TextFormat, cache: bool) -> None:
        self._table = tokenise_once(rows, pair_encoder(source, form, keep_ties=True), cache)
        self._rows = rows

    def added_to(self, job: Job) -> Job:
        return replace(job, held_out_texts=Texts(2 * len(self._table), self._table.extent))

    @torch.no_grad()
    def __call__(self, judge: RewardModelRunner) -> Evaluation:
        texts = [text for pair in self._table for text in pair]
        scores = judge.outputs(texts).view(-1, 2)
        # Two places in a batch can round one text differently.
        differ = [chosen != rejected for chosen, rejected in self._table]
        terms = RewardModelling().terms_of(
            (scores[:, 0] - scores[:, 1]) * scores.new_tensor(differ)
        )
        figures = {
            "accuracy": terms.logged["accuracy"],
            "length_accuracy": self._wins_by_length(),
            "loss": terms.loss,
            "margin": terms.logged["margin"],
            "chosen_score": scores[:, 0],
            "rejected_score": scores[:, 1],
        }
        samples = [
            {key: row[key] for key in ("prompt", "chosen", "rejected")}
            | {"chosen_score": chosen, "rejected_score": rejected}
            for row, (chosen, rejected) in zip(self._rows, scores.tolist(), strict=True)
        ]
        found = {name: Measurement.mean(values.tolist()) for name, values in figures.items()}
        return Evaluation(found, samples, len(samples))

    def _wins_by_length(self) -> torch.Tensor:
        """Of the better of two rules: the side with more characters, or the one with fewer."""
        longer = won(torch.tensor([len(r["chosen"]) - len(r["rejected"]) for r in self._rows]))
        return longer if longer.mean() >= 0.5 else 1 - longer
