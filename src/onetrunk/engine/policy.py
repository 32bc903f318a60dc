"""A language model that can sample, search and score."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from onetrunk.core.errors import UsageError
from onetrunk.core.ops import graphs
from onetrunk.core.ops.advantages import masked
from onetrunk.core.ops.batching import coordinates
from onetrunk.core.ops.shared_prompts import Piece
from onetrunk.core.types import (
    ActionValues,
    Example,
    Extent,
    Ids,
    Mask,
    PerToken,
    Prompt,
    Rollouts,
    Sequences,
    Text,
)
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import LoadedModel
from onetrunk.engine.config import OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import Sampling, Texts
from onetrunk.engine.memory.offload import OffloadedWeights, own_weights
from onetrunk.engine.microbatches import ModelRunner
from onetrunk.engine.ranks.assign import assign_by_prompt, list_in_order, stack_in_order
from onetrunk.engine.rollouts import fetch_share, merge_shares, strip_local
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.network.network import Network
from onetrunk.model.network.passes import CriticPass, LogProbPass, QPass
from onetrunk.model.network.trunk import Roles, Trunk
from onetrunk.model.network.twin import refresh
from onetrunk.model.patches.mixed_precision import keeping_casts
from onetrunk.sampling.beams import BeamSearch
from onetrunk.sampling.config import GenerationConfig, MaskConfig
from onetrunk.sampling.local import Means
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader
from onetrunk.sampling.token_loop import TokenLoop

logger = logging.getLogger(__name__)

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
    samples: int = 1,
) -> Sampling:
    """What the planner needs to know of responding to so many prompts at a time."""
    extent = prompts.continued(generation.min_new_tokens, generation.max_new_tokens)
    codec = Restrictions(generation, [0], vocabulary, mask).codec
    one_set = codec.pack(torch.ones(1, vocabulary, dtype=torch.bool)).nbytes if codec else 0
    return Sampling(
        Texts(rows * generation.beams, extent, generation.beams, samples),
        prompts,
        masked=mask is not None,
        sorts=bool(generation.top_p or (mask and mask.top_p)),
        set_bytes=one_set if generation.beams == 1 else 0,
    )


def _replays(budget: Budget) -> bool:
    job = budget.forecast.job
    has_no_beams = any(sampling.texts.group == 1 for sampling in job.samplings)
    is_possible = graphs.has_graphs(job.model.numerics.device) and not budget.plan.is_sharded
    return job.speed.cuda_graphs and has_no_beams and is_possible


class Policy(ModelRunner):
    """Several processes divide each job among them, and each gets the whole result."""

    network: Network

    def __init__(
        self, source: GeneratorSource, roles: Roles, optimizer: OptimizerConfig, budget: Budget
    ) -> None:
        self.numerics = budget.forecast.job.model.numerics
        self.device = self.numerics.device
        self._source = source
        roles = replace(
            roles,
            shared_prompts=budget.plan.share_prompts,
            shared_cache=budget.forecast.job.has_shared_cache,
            cuda_graphs=_replays(budget),
        )
        self._loaded = LoadedModel(
            partial(Trunk, source, roles), self.numerics, budget.plan.is_sharded, source.is_given
        )
        self._trunk = self._loaded.built
        self.network = network = self._trunk.network
        self.engine = self._loaded.engine(optimizer, budget)
        self.budget = budget
        self.model = self._trunk.model
        self.tokenizer = source.tokenizer
        self._reference, self._mask_policy = (
            OffloadedWeights(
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
        paths = {
            name: exact and (self.budget.plan.cache_frozen or not name.startswith("frozen"))
            for name, exact in self._trunk.fast_paths.items()
        }
        if "shared_prompts" in paths:  # a critic that began as a reward model has its own shortcuts
            paths["shared_prompts"] = all(m.fast_paths.shared_prompts for m in self.learners)
        return paths | self.engine.fast_paths

    @property
    def learners(self) -> list[LanguageModel]:
        return [model for model in (self.network.policy, self.network.critic) if model is not None]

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
        planned: Sampling | None = None,
    ) -> Rollouts:
        """`planned` is this work as the plan knows it, if its rows may share their prompts."""
        sampled: tuple[list[int], Sequences] | None = None

        def work(rows: list[int]) -> Rollouts:
            nonlocal sampled
            own = [prompts[row] for row in rows], [keys[row] for row in rows]
            rollouts = self._sampled(*own, generation, mask, planned)
            sampled = rows, rollouts.sequences
            return strip_local(rollouts)

        parts = self._decode([prompt.ids for prompt in prompts], generation, mask, work)
        return merge_shares(prompts, parts, sampled)

    def search(
        self, prompts: Sequence[Ids], generation: GenerationConfig, mask: MaskConfig | None = None
    ) -> list[Ids]:
        def work(rows: list[int]) -> list[Ids]:
            planned = self.budget.forecast.job.held_out_responses
            search = BeamSearch(self._means(generation, mask, planned))
            return search([prompts[row] for row in rows])

        return list_in_order(self._decode(prompts, generation, mask, work))

    def refresh_mask_policy(self) -> None:
        assert self.network.mask_policy is not None
        refresh(self.network.mask_policy, self.network.policy, self.engine.weight_store.held)

    def sync_q_targets(self, rate: float) -> None:
        assert self.network.q_heads is not None
        with self.budget.unsplittable("while updating the Q targets"):
            self.network.q_heads.sync_targets(rate, self.engine.weight_store.held)

    def logprobs(self, texts: Sequence[Text], reference: bool = False) -> tuple[PerToken, Mask]:
        """Of one micro-batch of given responses."""
        sequences = self._sequences(texts)
        plan = self.budget.plan
        work = LogProbPass(
            sequences, 1.0, plan.head_tokens, reference=reference, is_unsharded=not plan.is_sharded
        )
        return self.engine.forward(work).logprobs, sequences.mask

    def action_values(self, texts: Sequence[Text]) -> tuple[ActionValues, Mask]:
        """Of one micro-batch of given responses."""
        sequences = self._sequences(texts)
        return self.engine.forward(QPass(sequences, self.budget.plan.head_tokens)), sequences.mask

    def totals(self, examples: Sequence[Example], reference: bool = False) -> Tensor:
        """Each response's log-prob, in a row for each of one micro-batch's examples."""
        logprobs, mask = self.logprobs([text for texts in examples for text in texts], reference)
        return masked(logprobs, mask).sum(-1).view(len(examples), -1)

    def all_totals(self, examples: Sequence[Example], reference: bool = False) -> Tensor:
        """Of any number of examples, without gradients."""

        def of(batch: list[int]) -> Tensor:
            return self.totals([examples[at] for at in batch], reference)

        model = self.network.reference if reference else self.network.policy
        assert model is not None
        within = self._reference.visiting if reference else nullcontext
        return stack_in_order(self.read(self.pieces(examples), of, [model], within=within))

    def rescored(self, sequences: Sequences, temperature: float, reference: bool) -> PerToken:
        """The log-probs of any number of rollouts, without gradients."""

        def of(part: Sequences) -> PerToken:
            work = LogProbPass(part, temperature, self.budget.plan.head_tokens, reference=reference)
            return self.engine.forward(work).logprobs

        if reference:
            unrestricted, model = replace(sequences, allowed=None), self.network.reference
            return self._of_rollouts(of, unrestricted, model, self._reference.visiting)
        return self._of_rollouts(of, sequences, self.network.policy)

    def values(self, sequences: Sequences) -> PerToken:
        """A separate critic's."""
        unrestricted = replace(sequences, allowed=None)
        return self._of_rollouts(
            lambda part: self.engine.forward(CriticPass(part)), unrestricted, self.network.critic
        )

    def save(self, folder: Path) -> None:
        self._with_whole(lambda trunk: trunk.save(folder))

    def save_skeleton(self, folder: Path) -> None:
        self._with_whole(lambda trunk: trunk.save(folder, critic={}))

    def _with_whole(self, use: Callable[[Trunk], None]) -> None:
        weights = self.engine.weight_store.weights()
        self._loaded.on_first({n: w for n, w in weights.items() if self._trunk.saves(n)}, use)

    def _sampled(
        self,
        prompts: list[Prompt],
        keys: list[int],
        generation: GenerationConfig,
        mask: MaskConfig | None,
        planned: Sampling | None,
    ) -> Rollouts:
        def sample(static: bool) -> Rollouts:
            sampler = TokenLoop(self._means(generation, mask, planned, static), self.device)
            return sampler(prompts, keys, self.budget.plan.cache_frozen)

        if self.fast_paths.get("cuda_graphs"):
            try:
                return sample(static=True)
            except graphs.NotReplayableError as error:
                logger.warning(f"cuda_graphs: sampling goes on without them: {error}")
                self._trunk.fast_paths["cuda_graphs"] = False
        return sample(static=False)

    def _means(
        self,
        generation: GenerationConfig,
        mask: MaskConfig | None,
        planned: Sampling | None,
        static: bool = False,
    ) -> Means:
        plan, reader = self.budget.plan, self.reader(generation)
        restrictions = Restrictions(
            generation,
            reader.stop_ids,
            self._source.vocabulary,
            mask,
            self.tokenizer.all_special_ids,
            static,
        )
        sharers = (
            self.budget.forecast.job.sharers(planned) if self.fast_paths.get("shared_cache") else 1
        )
        sizes = plan.sampling_tokens, plan.micro_batch_tokens, sharers
        return Means(self.engine.forward, generation, reader, restrictions, *sizes)

    def _decode(
        self,
        prompts: Sequence[Ids],
        generation: GenerationConfig,
        mask: MaskConfig | None,
        work: Callable[[list[int]], Result],
    ) -> list[tuple[list[int], Result]]:
        def whole(rows: list[int]) -> Result:
            with (
                self._mask_policy.visiting() if mask else nullcontext(),
                keeping_casts(self.network, self.numerics),
            ):
                return work(rows)

        models = [self.network.policy, self.network.mask_policy if mask else None]
        keep = [model for model in models if model and self.budget.plan.keep_gathered]
        pieces = [Piece(generation.max_new_tokens, prompt=tuple(prompt)) for prompt in prompts]
        shares = assign_by_prompt(pieces, ranks.world.count)
        return self.engine.weight_store.read(self.budget, "sampling", shares, whole, keep)

    def _sequences(self, texts: Sequence[Text]) -> Sequences:
        prompts, responses, given = map(list, zip(*texts, strict=True))
        shape = len(texts), max(map(len, responses))
        mask = torch.zeros(shape, dtype=torch.bool, device=self.device)
        sequences = Sequences(prompts, responses, mask, given=given)
        mask.index_put_(coordinates(sequences.slots, self.device), mask.new_ones(()))
        return sequences

    def _of_rollouts(
        self,
        of: Callable[[Sequences], PerToken],
        sequences: Sequences,
        model: LanguageModel | None,
        within: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> PerToken:
        assert model is not None
        pieces = self.pieces(sequences.examples)
        shares = assign_by_prompt(pieces, ranks.world.count, sequences.owner_ranks)
        here = fetch_share(sequences, shares)
        return stack_in_order(
            self.read(
                pieces, lambda rows: of(here.select(rows)), [model], shares, here.frozen, within
            )
        )
