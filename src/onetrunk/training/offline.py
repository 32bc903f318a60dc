"""Learning from given examples, one optimizer step at a time."""

import math

import torch

from onetrunk.data.order import rows_for_step
from onetrunk.data.store import TokenTable
from onetrunk.methods.base import OfflineMethod
from onetrunk.runtime.job import Texts
from onetrunk.training.base import Step, Training
from onetrunk.training.gradient import Gradient
from onetrunk.types import Example, Metrics


class OfflineTraining(Training):
    def _learn_from(self, examples: TokenTable, method: OfflineMethod) -> None:
        self._examples = examples
        self._method = method
        self._steps_an_epoch = math.ceil(len(examples) / self.config.method.batch_size)
        run = self.config.run
        by_epochs = math.ceil((run.epochs or 1) * self._steps_an_epoch)
        self.steps = (
            min(run.steps, by_epochs) if run.steps and run.epochs else run.steps or by_epochs
        )

    def _batch(self) -> Texts:
        examples = self._examples
        size = min(self.config.method.batch_size, len(examples))
        piece = len(self._method.pieces([examples[0]])[0])
        return Texts(size * examples.most_texts, examples.extent, piece)

    def advance(self) -> Step:
        config, step, lr = self.config, self.step + 1, self.next_lr()
        rows = rows_for_step(len(self._examples), config.method.batch_size, config.run.seed, step)
        batch = [self._examples[row] for row in rows]
        logged = self.trainee.engine.gather(lambda: self._accumulate(batch))
        with self._changing():
            norm = self.trainee.engine.step(lr)
            skipped = int(not math.isfinite(norm))
            self._count_step(1 - skipped, skipped)
        metrics = {"step": step, **logged, "grad_norm": norm, "skipped_updates": skipped}
        metrics |= {"lr": lr, "epoch": step / self._steps_an_epoch}
        return Step(metrics, sum(text.length for example in batch for text in example), [])

    @torch.enable_grad()
    def _accumulate(self, batch: list[Example]) -> Metrics:
        pieces = self._method.pieces(batch)
        sizes = [len(piece) * max(text.length for text in piece) for piece in pieces]
        tokens = self.trainee.budget.plan.micro_batch_tokens
        gradient = Gradient(self.trainee.engine, self._method.divisor(batch), sizes, tokens)
        for part in gradient.micro_batches():
            gradient.add(self._method.terms(self.trainee, [pieces[at] for at in part]))
        return gradient.means()
