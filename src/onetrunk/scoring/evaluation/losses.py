"""An offline method's own loss, and what it logs, on held-out rows."""

from dataclasses import replace

from torch import Tensor

from onetrunk.core.ops.advantages import masked
from onetrunk.data.columns.table import Rows
from onetrunk.data.tokens.table import TokenTable
from onetrunk.engine.memory.job import Job, Texts
from onetrunk.engine.microbatches import ModelRunner, take_targets
from onetrunk.methods.base import OfflineMethod
from onetrunk.sampling.rollouts import interleave
from onetrunk.scoring.metrics.measurement import Measurement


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
