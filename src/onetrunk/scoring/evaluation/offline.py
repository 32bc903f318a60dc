"""Evaluators that read held-out texts: an offline method's loss, and a reward model's accuracy."""

from dataclasses import replace

import torch
from torch import Tensor

from onetrunk.core.ops.advantages import masked
from onetrunk.core.types import Row
from onetrunk.data.columns.messages import as_plain_text, reply_of
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.table import TokenTable
from onetrunk.engine.memory.job import Job, Texts
from onetrunk.engine.microbatches import ModelRunner, take_targets
from onetrunk.engine.ranks.tokens import tokenise_once
from onetrunk.engine.reward_model import RewardModelRunner, pair_encoder
from onetrunk.methods.base import OfflineMethod, won
from onetrunk.methods.reward import RewardModelling
from onetrunk.model.network.reward_model import BackboneSource
from onetrunk.sampling.rollouts import interleave
from onetrunk.scoring.evaluation.result import Evaluation
from onetrunk.scoring.metrics.measurement import Measurement

FIGURES = ("accuracy", "loss", "margin")  # those by which one model is better than another


class LossEvaluator:
    def __init__(self, rows: Rows, table: TokenTable, method: OfflineMethod) -> None:
        self._rows = rows.select(table.row_indices.tolist())
        self._table = table
        self._method = method

    def added_to(self, job: Job) -> Job:
        table, most = self._table, self._table.most_texts
        return replace(job, held_out_texts=Texts(most * len(table), table.extent, most, most))

    def __call__(self, runner: ModelRunner) -> dict[str, Measurement]:
        method, batch = self._method, list(self._table)
        pieces, targets = method.pieces(batch), method.targets(runner, batch, self._rows)

        def sums(part: list[int]) -> dict[str, Tensor]:
            terms = method.terms(runner, [pieces[at] for at in part], take_targets(targets, part))
            named = {"count": terms.mask.float(), "loss": terms.loss, **terms.logged}
            return {n: masked(v, terms.mask).view(len(part), -1).sum(-1) for n, v in named.items()}

        found = interleave(runner.read(runner.pieces(pieces), sums, runner.learners))
        counts = found.pop("count").tolist()
        return {name: Measurement.ratio(own.tolist(), counts) for name, own in found.items()}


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
            {
                "prompt": row["prompt"],
                "chosen": _shown(row, "chosen"),
                "rejected": _shown(row, "rejected"),
            }
            | {"chosen_score": chosen, "rejected_score": rejected}
            for row, (chosen, rejected) in zip(self._rows, scores.tolist(), strict=True)
        ]
        found = {name: Measurement.mean(values.tolist()) for name, values in figures.items()}
        return Evaluation(found, samples, len(samples))

    def _wins_by_length(self) -> torch.Tensor:
        """Score each pair by the better of two rules: the longer side wins, or the shorter."""
        leads = [len(_shown(row, "chosen")) - len(_shown(row, "rejected")) for row in self._rows]
        longer = won(torch.tensor(leads))
        return longer if longer.mean() >= 0.5 else 1 - longer


def _shown(row: Row, side: str) -> str:
    reply = reply_of(row, side)
    return reply if isinstance(reply, str) else as_plain_text(reply)
