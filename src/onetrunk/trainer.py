"""A run in parts: generate, score, update, evaluate, save."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from onetrunk.config.reading import ConfigLike, load_config
from onetrunk.data.encoding import PromptEncoder
from onetrunk.data.order import optimizer_batches, prompts_for_step
from onetrunk.data.rows import PlacedRow, read_rows
from onetrunk.decode.sampler import Sampler
from onetrunk.decode.text import ResponseReader
from onetrunk.errors import UsageError
from onetrunk.model.source import ModelSource
from onetrunk.model.trunk import Trunk
from onetrunk.ops.randomness import Stream, sequence_keys
from onetrunk.rewards.samples import Samples
from onetrunk.rewards.scorer import Scorer
from onetrunk.run_folder import RunFolder, require_unused
from onetrunk.runtime.engine import Engine, default_device
from onetrunk.runtime.memory import keep_freed_memory, make_plan
from onetrunk.runtime.schedule import lr_factor
from onetrunk.summary import Evaluation, Summary, readable
from onetrunk.types import Metrics, Rollouts, Scores
from onetrunk.update import Learner


class Trainer:
    """Everything that `onetrunk.train` does, for those who write their own loop.

    for _ in range(steps):
        rollouts = trainer.generate()
        metrics = trainer.update(rollouts, trainer.score(rollouts))
    trainer.save()
    """

    def __init__(self, config: ConfigLike) -> None:
        self.config = config = load_config(config)
        self.step = 0  # updates that are done
        self.device = default_device()
        generation = config.generation

        # In order of cost, so that a mistake shows before any weights load.
        require_unused(config.run.dir)
        sources = {"data.train": config.data.train, "data.eval": config.data.eval}
        rows = {key: self._read(key, data) for key, data in sources.items() if data is not None}
        source = ModelSource(config.model)
        if max(generation.stop_ids, default=0) >= source.vocabulary:
            raise UsageError(
                f"generation.stop_ids: the model's ids end at {source.vocabulary - 1}."
            )
        check = partial(source.check_prompt, new_tokens=generation.max_new_tokens)
        continues = source.response_continues_prompt
        self._encoder = PromptEncoder(config.data, source.tokenizer, continues, check)
        self._prompts = {key: self._encoder.encode(key, found) for key, found in rows.items()}
        longest = max(len(prompt.ids) for prompt in self._prompts["data.train"])
        frozen_bytes = config.method.rollouts * source.state_bytes(
            longest + generation.max_new_tokens
        )
        self._plan = make_plan(config.memory, self.device, frozen_bytes)
        datasets = [[row for _, row in found] for found in rows.values()]
        self._scorer = Scorer(config.rewards, datasets, self.device, self._plan.micro_batch_tokens)

        set_seed(config.run.seed)
        self._trunk = Trunk(source, config.method.critic, self.device)
        keep_freed_memory(self.device)
        self._engine = Engine(self._trunk.network, config.optimizer)
        self._method = config.method.build()
        self._learner = Learner(self._engine, self._method, self._plan, generation.temperature)
        stop_ids = [token for token in self._trunk.stop_ids if 0 <= token < source.vocabulary]
        self._sampler = Sampler(
            self._engine.forward,
            generation,
            ResponseReader(source.tokenizer, generation, stop_ids, continues),
            source.vocabulary,
            self._plan.sampling_tokens,
            self._plan.micro_batch_tokens,
            self.device,
        )

    @property
    def model(self) -> Any:
        """The policy, as a transformers or a peft model."""
        return self._trunk.model

    @property
    def tokenizer(self) -> Any:
        return self._trunk.tokenizer

    @property
    def fast_paths(self) -> dict[str, bool]:
        """Each fast path that applies to this model and way of training, and whether it is on."""
        return {
            name: exact and (self._plan.cache_frozen or not name.startswith("frozen"))
            for name, exact in self._trunk.fast_paths.items()
        }

    def generate(self, prompts: Iterable[Any] | None = None) -> Rollouts:
        """Samples the next step's rollouts, for its share of the data or for the given prompts."""
        method, seed, step = self.config.method, self.config.run.seed, self.step + 1
        if prompts is None:
            pool, count = self._prompts["data.train"], method.rollouts // method.samples_per_prompt
            chosen = [pool[index] for index in prompts_for_step(len(pool), count, seed, step)]
        else:
            listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
            chosen = self._encoder.encode("prompts", self._read("prompts", listed))
        repeated = [prompt for prompt in chosen for _ in range(method.samples_per_prompt)]
        keys = sequence_keys(len(repeated), seed, Stream.ROLLOUTS, step)
        return self._sampler(repeated, keys, self._plan.cache_frozen)

    def score(self, rollouts: Rollouts) -> Scores:
        return self._scorer(Samples(rollouts.rows, rollouts.completions, rollouts.completion_ids))

    def update(self, rollouts: Rollouts, scores: Scores) -> Metrics:
        """Learns from scored rollouts, which completes a step, and returns its metrics."""
        config, method, step = self.config, self.config.method, self.step + 1
        experience = self._learner.experience(rollouts, scores)
        batches = optimizer_batches(
            len(rollouts.rows),
            method.samples_per_prompt,
            method.batch_size,
            method.update_epochs,
            config.run.seed,
            step,
        )
        lr = config.learning_rate * lr_factor(config.optimizer, step, config.run.steps)
        learned = self._learner.learn(experience, batches, lr)
        self.step = step
        return {"step": step, **Summary().add(experience).metrics(), **learned, "lr": lr}

    def evaluate(self) -> Evaluation:
        """Samples a response to each held-out prompt, with the same random draws every time."""
        if "data.eval" not in self._prompts:
            raise UsageError("data.eval: there are no held-out prompts to evaluate on.")
        prompts, size = self._prompts["data.eval"], self.config.method.rollouts
        keys = sequence_keys(len(prompts), self.config.run.seed, Stream.EVALUATION, 0)
        summary, samples = Summary(), []
        for start in range(0, len(prompts), size):
            part = slice(start, start + size)
            rollouts = self._sampler(prompts[part], keys[part], self._plan.cache_frozen)
            scores = self.score(rollouts)
            summary.add(self._learner.experience(rollouts, scores))
            samples += readable(rollouts, scores)
        metrics = {f"eval/{name}": value for name, value in summary.metrics().items()}
        return Evaluation(metrics, samples)

    def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Writes the model, its tokenizer and the critic; by default to the run's `model/`."""
        target = self._folder.model if folder is None else Path(folder)
        self._trunk.save(target)
        return target

    @cached_property
    def _folder(self) -> RunFolder:
        return RunFolder.create(self.config)

    def _read(self, key: str, source: str | list[Any]) -> list[PlacedRow]:
        return read_rows(key, source, self.config.data.columns.get("prompt", "prompt"))
