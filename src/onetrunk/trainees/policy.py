"""A language model that can sample, search and score."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from onetrunk.decode.beams import BeamSearch
from onetrunk.decode.config import GenerationConfig, MaskConfig
from onetrunk.decode.restrictions import Restrictions
from onetrunk.decode.sampler import Sampler
from onetrunk.decode.text import ResponseReader
from onetrunk.errors import UsageError
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.passes import Scoring
from onetrunk.model.trunk import Needs, Trunk
from onetrunk.model.twin import refresh
from onetrunk.ops.batching import coordinates, token_batches
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.engine import Engine
from onetrunk.runtime.memory import Plan, keep_freed_memory
from onetrunk.types import Ids, Mask, PerToken, Prompt, Rollouts, Sequences, Text


def check_stop_ids(key: str, generation: GenerationConfig, source: GeneratorSource) -> None:
    if max(generation.stop_ids, default=0) >= source.vocabulary:
        raise UsageError(f"{key}.stop_ids: the model's ids end at {source.vocabulary - 1}.")


class Policy:
    def __init__(
        self,
        source: GeneratorSource,
        needs: Needs,
        optimizer: OptimizerConfig,
        plan: Plan,
        device: torch.device,
    ) -> None:
        self._source = source
        self._trunk = Trunk(source, needs, device)
        keep_freed_memory(device)
        self.network = self._trunk.network
        self.engine = Engine(self.network, optimizer)
        self.plan = plan
        self.device = device
        self.model: Any = self._trunk.model
        self.tokenizer = source.tokenizer

    @property
    def fast_paths(self) -> dict[str, bool]:
        return {
            name: exact and (self.plan.cache_frozen or not name.startswith("frozen"))
            for name, exact in self._trunk.fast_paths.items()
        }

    def reader(self, generation: GenerationConfig) -> ResponseReader:
        source = self._source
        stop_ids = [token for token in self._trunk.stop_ids if 0 <= token < source.vocabulary]
        continues = source.response_continues_prompt
        return ResponseReader(source.tokenizer, generation, stop_ids, continues)

    def sample(
        self,
        prompts: Sequence[Prompt],
        keys: list[int],
        generation: GenerationConfig,
        mask: MaskConfig | None = None,
    ) -> Rollouts:
        plan, reader = self.plan, self.reader(generation)
        sampler = Sampler(
            self.engine.forward,
            generation,
            reader,
            self._restrictions(generation, reader, mask),
            plan.sampling_tokens,
            plan.micro_batch_tokens,
            self.device,
        )
        return sampler(prompts, keys, plan.cache_frozen)

    def refresh_mask_policy(self) -> None:
        assert self.network.mask_policy is not None
        refresh(self.network.mask_policy, self.network.policy)

    def _restrictions(
        self, generation: GenerationConfig, reader: ResponseReader, mask: MaskConfig | None
    ) -> Restrictions:
        return Restrictions(
            generation,
            reader.stop_ids,
            self._source.vocabulary,
            mask,
            self.tokenizer.all_special_ids,
        )

    def search(
        self, prompts: Sequence[Ids], generation: GenerationConfig, mask: MaskConfig | None = None
    ) -> list[Ids]:
        reader = self.reader(generation)
        budgets = self.plan.sampling_tokens, self.plan.micro_batch_tokens
        return BeamSearch(
            self.engine.forward,
            generation,
            reader,
            self._restrictions(generation, reader, mask),
            *budgets,
        )(prompts)

    def logprobs(self, texts: Sequence[Text]) -> tuple[PerToken, Mask]:
        """Of one micro-batch of given responses."""
        prompts, responses, given = map(list, zip(*texts, strict=True))
        shape = len(texts), max(map(len, responses))
        mask = torch.zeros(shape, dtype=torch.bool, device=self.device)
        sequences = Sequences(prompts, responses, mask, given=given)
        mask[coordinates(sequences.slots, self.device)] = True
        return self.engine.forward(Scoring(sequences, 1.0, self.plan.head_tokens)).logprobs, mask

    @torch.no_grad()
    def reference_logprobs(self, sequences: Sequences, temperature: float) -> PerToken:
        logprobs = torch.zeros(sequences.mask.shape, device=self.device)
        for rows in token_batches(sequences.lengths, self.plan.micro_batch_tokens):
            work = Scoring(
                sequences.select(rows), temperature, self.plan.head_tokens, reference=True
            )
            logprobs[rows] = self.engine.forward(work).logprobs
        return logprobs

    def save(self, folder: Path) -> None:
        self._trunk.save(folder)
