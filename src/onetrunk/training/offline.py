"""Learning from given examples, one optimizer step at a time."""

import math

import torch

from onetrunk.data.order import rows_for_step
from onetrunk.data.store import TokenTable
from onetrunk.methods.base import OfflineConfig, Targets, Terms, rows_of
from onetrunk.rows.table import Rows
from onetrunk.runtime.job import Texts
from onetrunk.training.base import Step, Training
from onetrunk.training.gradient import Gradient
from onetrunk.types import Example, Metrics


class OfflineTraining(Training):
    _targets_phase = "update"

    def _learn_from(self, rows: Rows, examples: TokenTable) -> None:
        settings = self.config.method
        assert isinstance(settings, OfflineConfig)
        self._rows = rows
        self._examples = examples
        self._method = settings.build(rows.select(examples.row_indices.tolist()))
        self._steps_an_epoch = math.ceil(len(examples) / self.config.method.batch_size)
        run = self.config.run
        by_epochs = math.ceil((run.epochs or 1) * self._steps_an_epoch)
        self.steps = (
            min(run.steps, by_epochs) if run.steps and run.epochs else run.steps or by_epochs
        )

    def _batch(self, shares_prompts: bool) -> Texts:
        examples = self._examples
        size = min(self.config.method.batch_size, len(examples))
        piece = len(self._method.pieces([examples[0]])[0])
        samples = examples.most_texts if shares_prompts else 1
        return Texts(size * examples.most_texts, examples.extent, piece, samples)

    def advance(self) -> Step:
        config, step, lr = self.config, self.step + 1, self.next_lr()
        rows = rows_for_step(len(self._examples), config.method.batch_size, config.run.seed, step)
        batch = [self._examples[row] for row in rows]
        given = self._rows.select(self._examples.row_indices[rows].tolist())
        with self.clock.timing(self._targets_phase):
            targets = self._method.targets(self.trainee, batch, given)
        with self.clock.timing("update"):
            logged = self.trainee.engine.gather(lambda: self._accumulate(batch, targets))
        with self.clock.timing("update"), self._changing():
            norm = self.trainee.engine.step(lr)
            skipped = int(not math.isfinite(norm))
            self._count_step(1 - skipped, skipped)
            if not skipped:
                self._after_update()
        metrics = {"step": step, **logged, "grad_norm": norm, "skipped_updates": skipped}
        metrics |= {"lr": lr, "epoch": step / self._steps_an_epoch}
        return Step(metrics, sum(text.length for example in batch for text in example), [])

    def _after_update(self) -> None:
        pass

    @torch.enable_grad()
    def _accumulate(self, batch: list[Example], targets: Targets) -> Metrics:
        method, pieces = self._method, self._method.pieces(batch)

        def terms_of(part: list[int]) -> Terms:
            return method.terms(self.trainee, [pieces[at] for at in part], rows_of(targets, part))

        return Gradient(self.trainee, pieces, method.divisor(batch)).gather(terms_of)
