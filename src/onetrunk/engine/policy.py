"""A language model on its engine: the passes that samplers, methods and evaluations ask of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from onetrunk.core.ops.advantages import masked
from onetrunk.core.types import (
    ActionValues,
    AllowedSets,
    Example,
    FrozenStates,
    Ids,
    Mask,
    Outputs,
    PerToken,
    Sequences,
    SetCodec,
    Terms,
    Text,
)
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import LoadedModel
from onetrunk.engine.config import Idle, OptimizerConfig
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.fast_paths import ask_for_fast_paths
from onetrunk.engine.memory.offload import OffloadedWeights, own_weights
from onetrunk.engine.microbatches import ModelRunner
from onetrunk.engine.splitting import Piece, assign_by_prompt, list_in_order, stack_in_order
from onetrunk.model.kv_cache.decoding import Decoding, decoding_class
from onetrunk.model.kv_cache.slots import Wave
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.serving import Part
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.network.network import Network, Pass
from onetrunk.model.network.passes import (
    CriticPass,
    LogProbPass,
    QPass,
    RescoringPass,
    Restrict,
    StatesPass,
)
from onetrunk.model.network.trunk import Roles, Trunk
from onetrunk.model.network.twin import refresh
from onetrunk.model.patches.mixed_precision import keeping_casts
from onetrunk.model.patches.sampling_copy import use_casts, use_sampling_copy

Result = TypeVar("Result")
Parts = tuple[Tensor | None, ...]


class Policy(ModelRunner):
    """Runs a language model. The ranks divide each job, and each gets the whole result."""

    network: Network
    source: GeneratorSource

    def __init__(
        self, source: GeneratorSource, roles: Roles, optimizer: OptimizerConfig, budget: Budget
    ) -> None:
        super().__init__(budget, source)
        job, plan = self.job, self.plan
        build = partial(Trunk, source, roles, **ask_for_fast_paths(job, plan, ranks.world.count))
        self._loaded = LoadedModel(build, self.numerics, plan.is_sharded, source.is_given)
        self._trunk = self._loaded.built
        self.network, self.model = self._trunk.network, self._trunk.model
        for model in self.network.modules():
            if isinstance(model, LanguageModel) and job.rollouts:
                model.response_limit = job.rollouts.texts.extent.response
        self.engine = self._loaded.engine(optimizer, budget)
        self._reference = self._offload("reference", self.network.reference)
        self._mask_policy = self._offload("mask_policy", self.network.mask_policy)

    @property
    def fast_paths(self) -> dict[str, bool]:
        paths = {
            name: exact and (self.plan.cache_frozen or not name.startswith("frozen"))
            for name, exact in self._trunk.fast_paths.items()
        }
        for name in paths.keys() & {"shared_prompts", "packing"}:
            # A critic that began as a reward model has its own.
            models = filter(None, (self.network.policy, self.network.critic))
            paths[name] = all(getattr(model.fast_paths, name) for model in models)
        return paths | self.engine.fast_paths

    @property
    def learners(self) -> list[LanguageModel]:
        policy = self.network.policy if self.network.optimizes_policy else None
        return [model for model in (policy, self.network.critic) if model is not None]

    @property
    def stop_ids(self) -> list[int]:
        return [token for token in self._trunk.stop_ids if 0 <= token < self.source.vocabulary]

    def switch_off(self, fast_path: str) -> None:
        self._trunk.fast_paths[fast_path] = False

    def fit_to_context(self, text: Text) -> Text:
        """Cut off the end of a response that the model could not read after this prompt."""
        response = text.response[: self.source.room_after(text.prompt)]
        return Text(text.prompt, response, [slot for slot in text.given if slot < len(response)])

    # Decoding.

    def decode_share(
        self,
        prompts: Sequence[Ids],
        new_tokens: int,
        is_masked: bool,
        work: Callable[[list[int]], Result],
    ) -> tuple[list[list[int]], Result | None]:
        """Divide the prompts, and call `work` on this process's share. Returns all the shares too.

        `work` is called again if memory runs out, so it has to read the plan each time.
        """
        keep = self._decoders(is_masked) if self.plan.keep_gathered else []
        pieces = [Piece(new_tokens, prompt=tuple(prompt)) for prompt in prompts]
        shares = assign_by_prompt(pieces, ranks.world.count)
        with self.engine.weight_store.reading(self.budget, keep):
            share = shares[ranks.world.rank]
            own = self.budget.attempt("sampling", partial(work, share)) if share else None
        return shares, own

    @contextmanager
    def decoding(self, is_masked: bool) -> Iterator[None]:
        """Hold on the device what every token needs: casts, copies and the mask policy."""
        with ExitStack() as held:
            if is_masked:
                held.enter_context(self._mask_policy.visiting())
            if self.numerics.is_mixed:
                held.enter_context(keeping_casts(self.network, self.numerics))
            blocks = self.network.model.get_submodule(self.network.policy.anatomy.blocks)
            if self.numerics.is_mixed and self.engine.fast_paths.get("compile"):
                held.enter_context(use_casts(blocks, self.numerics.dtype))
            if self.plan.sampling_copy:
                held.enter_context(use_sampling_copy(blocks, self.job.packs_weights))
            yield

    def start_decoding(
        self,
        prompts: Sequence[Ids],
        wave: Wave,
        new_tokens: int,
        is_masked: bool,
        record: bool = False,
        static: bool = False,
    ) -> Decoding:
        models, tokens = self._decoders(is_masked), self.plan.micro_batch_tokens
        return decoding_class(models[0])(models, prompts, wave, new_tokens, tokens, record, static)

    def _decoders(self, is_masked: bool) -> list[LanguageModel]:
        twin = self.network.mask_policy
        return [self.network.policy, *([twin] if is_masked and twin else [])]

    # One micro-batch of given responses, with gradients.

    def logprobs(self, texts: Sequence[Text], reference: bool = False) -> tuple[PerToken, Mask]:
        sequences = Sequences.of_texts(texts, self.device)
        outputs = self.engine.forward(self.logprob_pass(sequences, 1.0, reference=reference))
        return outputs.logprobs, sequences.mask

    def action_values(self, texts: Sequence[Text]) -> tuple[ActionValues, Mask]:
        sequences = Sequences.of_texts(texts, self.device)
        return self.engine.forward(QPass(sequences, self.plan.head_tokens)), sequences.mask

    def totals(self, examples: Sequence[Example], reference: bool = False) -> Tensor:
        """Sum each response's log-probs, in a row for each example."""
        logprobs, mask = self.logprobs([text for texts in examples for text in texts], reference)
        return masked(logprobs, mask).sum(-1).view(len(examples), -1)

    def compute_terms(
        self,
        sequences: Sequences,
        temperature: float,
        loss: Callable[[Outputs], Terms],
        weigh: Callable[[Terms], Tensor] | None,
        **reads: bool,
    ) -> tuple[Outputs, Terms]:
        """Compute a loss. If it is a sum over tokens, `weigh` spares the head a second product."""
        # DeepSpeed would reduce each gradient of the head as if it were the last.
        is_early = self.plan.engine in ("none", "ddp")
        objective = (lambda outputs: weigh(loss(outputs))) if weigh and is_early else None
        work = self.logprob_pass(sequences, temperature, objective=objective, **reads)
        outputs = self.engine.forward(work)
        return outputs, loss(outputs)

    def logprob_pass(self, sequences: Sequences, temperature: float, **options: Any) -> LogProbPass:
        plan = self.plan
        return LogProbPass(
            sequences, temperature, plan.head_tokens, is_unsharded=not plan.is_sharded, **options
        )

    # Any number of texts, without gradients.

    def all_totals(self, examples: Sequence[Example], reference: bool = False) -> Tensor:
        def totals_of(batch: list[int]) -> Tensor:
            return self.totals([examples[at] for at in batch], reference)

        model = self.network.reference if reference else self.network.policy
        assert model is not None
        within = self._reference.visiting if reference else nullcontext
        return stack_in_order(self.read(self.pieces(examples), totals_of, [model], within=within))

    def score(self, sequences: Sequences, temperature: float, **reads: bool) -> Outputs:
        """Compute the policy's log-probs of rollouts, and what else `LogProbPass` is asked for."""

        def make_pass(part: Sequences) -> LogProbPass:
            return self.logprob_pass(part, temperature, **reads)

        return _stack_outputs(self._read(sequences, self.network.policy, make_pass))

    def rescore(
        self,
        sequences: Sequences,
        temperature: float,
        restrict: Restrict,
        codec: SetCodec | None,
        is_masked: bool,
    ) -> tuple[Outputs, Sequences]:
        """Compute what sampling would have kept. The sequences come back with allowed sets."""
        sets: list[Tensor | None] = [None] * len(sequences.prompts)

        def run(batch: list[int]) -> Outputs:
            part, size = sequences.select(batch), self.plan.head_tokens
            work = RescoringPass(part, temperature, size, restrict, codec, is_masked)
            outputs, packed = self.engine.forward(work)
            for index, own in zip(batch, () if packed is None else packed, strict=False):
                sets[index] = own
            return outputs

        pieces = self.pieces(sequences.examples)
        shares = assign_by_prompt(pieces, ranks.world.count)
        within = self._mask_policy.visiting if is_masked else nullcontext
        parts = self.read(pieces, run, self._decoders(is_masked), shares, within=within)
        if codec is not None:
            owners = list_in_order([(own, [rank] * len(own)) for rank, own in enumerate(shares)])
            allowed = AllowedSets.stack(sets, codec)
            sequences = replace(sequences, allowed=allowed, owner_ranks=owners)
        return _stack_outputs(parts), sequences

    def reference_logprobs(self, sequences: Sequences, temperature: float) -> PerToken:
        make_pass = partial(self.logprob_pass, temperature=temperature, reference=True)
        unrestricted, reference = replace(sequences, allowed=None), self.network.reference
        parts = self._read(unrestricted, reference, make_pass, self._reference.visiting)
        return stack_in_order([(batch, outputs.logprobs) for batch, outputs in parts])

    def states(self, sequences: Sequences) -> list[Tensor]:
        """Compute the hidden states that predict each response's tokens, on the host."""
        unrestricted = replace(sequences, allowed=None)
        return list_in_order(self._read(unrestricted, self.network.policy, StatesPass))

    def critic_values(self, sequences: Sequences) -> PerToken:
        """Compute a separate critic's values."""
        unrestricted = replace(sequences, allowed=None)
        return stack_in_order(self._read(unrestricted, self.network.critic, CriticPass))

    def _read(
        self,
        sequences: Sequences,
        model: LanguageModel | None,
        make_pass: Callable[[Sequences], Pass[Result]],
        within: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> list[tuple[list[int], Result]]:
        assert model is not None
        pieces = self.pieces(sequences.examples)
        shares = assign_by_prompt(pieces, ranks.world.count, sequences.owner_ranks)
        here = fetch_share(sequences, shares)

        def run(batch: list[int]) -> Result:
            return self.engine.forward(make_pass(here.select(batch)))

        return self.read(pieces, run, [model], shares, here.frozen, within)

    # The weights.

    def refresh_mask_policy(self) -> None:
        assert self.network.mask_policy is not None
        refresh(self.network.mask_policy, self.network.policy, self.engine.weight_store.held)

    def sync_q_targets(self, rate: float) -> None:
        assert self.network.q_heads is not None
        with self.budget.unsplittable("while updating the Q targets"):
            self.network.q_heads.sync_targets(rate, self.engine.weight_store.held)

    def save(self, folder: Path, is_skeleton: bool = False) -> None:
        weights = self.engine.weight_store.weights()
        saved = {name: weight for name, weight in weights.items() if self._trunk.saves(name)}
        state: dict[str, Tensor] | None = {} if is_skeleton else None
        self._loaded.on_rank_zero(saved, lambda trunk: trunk.save(folder, state))

    def export(self, folder: Path, part: Part) -> None:
        """Write the adapter, its base or the merged model, for an inference engine."""
        wanted = {
            name: weight
            for name, weight in self.engine.weight_store.weights().items()
            if name.startswith("policy.") and (weight.requires_grad or part != "adapter")
        }
        dtype = self.numerics.dtype
        with self.budget.unsplittable("while writing the weights for the sampler"):
            self._loaded.on_rank_zero(wanted, lambda trunk: trunk.export(folder, part, dtype))

    def _offload(self, part: Idle, twin: LanguageModel | None) -> OffloadedWeights:
        weights = own_weights(twin if part in self.plan.offload else None, self.network.policy)
        return OffloadedWeights(weights, self.device)


def _stack_outputs(parts: Sequence[tuple[list[int], Outputs]]) -> Outputs:
    batches, outputs = zip(*parts, strict=True)
    logprobs, *others = (
        None if own[0] is None else stack_in_order(list(zip(batches, own, strict=True)))
        for own in zip(*outputs, strict=True)
    )
    assert logprobs is not None
    return Outputs(logprobs, *others)


def fetch_share(sequences: Sequences, shares: Sequence[Sequence[int]]) -> Sequences:
    """Fetch the frozen states and sets of this process's share from those that sampled them."""
    if (owner_ranks := sequences.owner_ranks) is None or ranks.world.is_alone:
        return sequences
    if sequences.frozen:
        frozen = [FrozenStates(*index) for index in _fetch(sequences.frozen, owner_ranks, shares)]
        sequences = replace(sequences, frozen=frozen)
    if sets := sequences.allowed:
        fetched = _fetch([(index,) for index in sets.unbind()], owner_ranks, shares)
        share = set(shares[ranks.world.rank])
        if any(sets.places[index] is None for index in share):
            rows = [own if index in share else None for index, (own,) in enumerate(fetched)]
            sequences = replace(sequences, allowed=AllowedSets.stack(rows, sets.codec))
    return sequences


def _fetch(
    held: Sequence[Parts], owner_ranks: Sequence[int], shares: Sequence[Sequence[int]]
) -> list[Parts]:
    """Send each row's tensors from its owner to the ranks that have it in their share."""
    rank, fetched = ranks.world.rank, list(held)

    def to_send(sender: int, receiver: int) -> list[int]:
        return [index for index in shares[receiver] if owner_ranks[index] == sender != receiver]

    sent = [
        [part for index in to_send(rank, other) for part in held[index] if part is not None]
        for other in range(ranks.world.count)
    ]
    kinds = max(ranks.all_gather(_present_parts(held)))
    for sender, parcel in enumerate(map(iter, ranks.all_to_all(sent))):
        for index in to_send(sender, rank):
            fetched[index] = tuple(next(parcel) if has else None for has in kinds)
    return fetched


def _present_parts(held: Sequence[Parts]) -> list[bool]:
    return [any(part is not None for part in parts) for parts in zip(*held, strict=True)]
