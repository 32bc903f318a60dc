"""A language model that can sample, search and score."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch

from onetrunk.decode.beams import BeamSearch
from onetrunk.decode.config import GenerationConfig, MaskConfig
from onetrunk.decode.restrictions import Restrictions
from onetrunk.decode.sampler import Sampler
from onetrunk.decode.text import ResponseReader
from onetrunk.errors import UsageError
from onetrunk.model.generator import GeneratorSource
from onetrunk.model.mixed import keeping_casts
from onetrunk.model.passes import Scoring, Values
from onetrunk.model.root import Forward
from onetrunk.model.trunk import Needs, Trunk
from onetrunk.model.twin import refresh
from onetrunk.ops.batching import coordinates, token_batches
from onetrunk.runtime.budget import Budget
from onetrunk.runtime.config import OptimizerConfig
from onetrunk.runtime.engine import Engine
from onetrunk.runtime.job import Sampling, Texts
from onetrunk.runtime.offload import Parked, own_weights
from onetrunk.types import Extent, Ids, Mask, PerToken, Prompt, Rollouts, Sequences, Text

Result = TypeVar("Result")


def check_stop_ids(key: str, generation: GenerationConfig, source: GeneratorSource) -> None:
    if max(generation.stop_ids, default=0) >= source.vocabulary:
        raise UsageError(f"{key}.stop_ids: the model's ids end at {source.vocabulary - 1}.")


def sampling_of(
    rows: int,
    prompts: Extent,
    generation: GenerationConfig,
    mask: MaskConfig | None,
    vocabulary: int,
) -> Sampling:
    """What the planner needs to know of responding to so many prompts at a time."""
    extent = prompts.continued(generation.min_new_tokens, generation.max_new_tokens)
    codec = Restrictions(generation, [0], vocabulary, mask).codec
    one_set = codec.pack(torch.ones(1, vocabulary, dtype=torch.bool)).nbytes if codec else 0
    return Sampling(
        Texts(rows * generation.beams, extent, generation.beams),
        prompts,
        masked=mask is not None,
        sorts=bool(generation.top_p or (mask and mask.top_p)),
        set_bytes=one_set if generation.beams == 1 else 0,
    )


class Policy:
    def __init__(
        self, source: GeneratorSource, needs: Needs, optimizer: OptimizerConfig, budget: Budget
    ) -> None:
        self.numerics = budget.forecast.job.model.numerics
        self.device = self.numerics.device
        self._source = source
        self._trunk = Trunk(source, needs, self.numerics)
        self.network = network = self._trunk.network
        self.engine = Engine(network, optimizer, self.numerics, budget)
        self.budget = budget
        self.model: Any = self._trunk.model
        self.tokenizer = source.tokenizer
        self._reference, self._mask_policy = (
            Parked(
                own_weights(twin if part in budget.plan.offload else None, network.policy),
                self.device,
            )
            for part, twin in (
                ("reference", network.reference),
                ("mask_policy", network.mask_policy),
            )
        )

    @property
    def fast_paths(self) -> dict[str, bool]:
        return {
            name: exact and (self.budget.plan.cache_frozen or not name.startswith("frozen"))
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
        def work() -> Rollouts:
            sampler = Sampler(*self._decoder_parts(generation, mask), self.device)
            return sampler(prompts, keys, self.budget.plan.cache_frozen)

        return self._decode(work, mask)

    def search(
        self, prompts: Sequence[Ids], generation: GenerationConfig, mask: MaskConfig | None = None
    ) -> list[Ids]:
        return self._decode(
            lambda: BeamSearch(*self._decoder_parts(generation, mask))(prompts), mask
        )

    def refresh_mask_policy(self) -> None:
        assert self.network.mask_policy is not None
        refresh(self.network.mask_policy, self.network.policy)

    def logprobs(self, texts: Sequence[Text]) -> tuple[PerToken, Mask]:
        """Of one micro-batch of given responses."""
        prompts, responses, given = map(list, zip(*texts, strict=True))
        shape = len(texts), max(map(len, responses))
        mask = torch.zeros(shape, dtype=torch.bool, device=self.device)
        sequences = Sequences(prompts, responses, mask, given=given)
        mask[coordinates(sequences.slots, self.device)] = True
        work = Scoring(sequences, 1.0, self.budget.plan.head_tokens)
        return self.engine.forward(work).logprobs, mask

    def reference_logprobs(self, sequences: Sequences, temperature: float) -> PerToken:
        def of(part: Sequences) -> PerToken:
            work = Scoring(part, temperature, self.budget.plan.head_tokens, reference=True)
            return self.engine.forward(work).logprobs

        return self._in_micro_batches(of, sequences, self._reference.visiting)

    def values(self, sequences: Sequences) -> PerToken:
        """A separate critic's."""
        return self._in_micro_batches(lambda part: self.engine.forward(Values(part)), sequences)

    def save(self, folder: Path) -> None:
        self._trunk.save(folder)

    def save_skeleton(self, folder: Path) -> None:
        """What the trained weights can be loaded into."""
        self._trunk.save(folder, critic={})

    def _decoder_parts(
        self, generation: GenerationConfig, mask: MaskConfig | None
    ) -> tuple[Forward, GenerationConfig, ResponseReader, Restrictions, int, int]:
        plan, reader = self.budget.plan, self.reader(generation)
        restrictions = Restrictions(
            generation,
            reader.stop_ids,
            self._source.vocabulary,
            mask,
            self.tokenizer.all_special_ids,
        )
        sizes = plan.sampling_tokens, plan.micro_batch_tokens
        return self.engine.forward, generation, reader, restrictions, *sizes

    def _decode(self, work: Callable[[], Result], mask: MaskConfig | None) -> Result:
        def whole() -> Result:
            with (
                self._mask_policy.visiting() if mask else nullcontext(),
                keeping_casts(self.numerics),
            ):
                return work()

        return self.budget.attempt("sampling", whole)

    @torch.no_grad()
    def _in_micro_batches(
        self,
        of: Callable[[Sequences], PerToken],
        sequences: Sequences,
        within: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> PerToken:
        def whole() -> PerToken:
            result = torch.zeros(sequences.mask.shape, device=self.device)
            with within():
                for rows in token_batches(sequences.lengths, self.budget.plan.micro_batch_tokens):
                    result[rows] = of(sequences.select(rows))
            return result

        return self.budget.attempt("scoring", whole)
