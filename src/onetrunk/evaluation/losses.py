"""An offline method's own loss, and what it logs, on held-out rows."""

from dataclasses import replace

from torch import Tensor

from onetrunk.data.store import TokenTable
from onetrunk.methods.base import OfflineMethod, rows_of
from onetrunk.metrics.measurement import Measurement
from onetrunk.ops.estimates import masked
from onetrunk.rows.table import Rows
from onetrunk.runtime.job import Job, Texts
from onetrunk.trainees.base import Trainee
from onetrunk.trainees.joining import interleaved


class LossEvaluator:
    def __init__(self, rows: Rows, table: TokenTable, method: OfflineMethod) -> None:
        self._rows = rows.select(table.row_indices.tolist())
        self._table = table
        self._method = method

    def added_to(self, job: Job) -> Job:
        table, most = self._table, self._table.most_texts
        return replace(job, held_out_texts=Texts(most * len(table), table.extent, most, most))

    def __call__(self, trainee: Trainee) -> dict[str, Measurement]:
        method, batch = self._method, list(self._table)
        pieces, targets = method.pieces(batch), method.targets(trainee, batch, self._rows)

        def sums(part: list[int]) -> dict[str, Tensor]:
            terms = method.terms(trainee, [pieces[at] for at in part], rows_of(targets, part))
            named = {"count": terms.mask.float(), "loss": terms.loss, **terms.logged}
            return {n: masked(v, terms.mask).view(len(part), -1).sum(-1) for n, v in named.items()}

        found = interleaved(trainee.read(trainee.pieces(pieces), sums, trainee.learners))
        counts = found.pop("count").tolist()
        return {name: Measurement.ratio(own.tolist(), counts) for name, own in found.items()}
