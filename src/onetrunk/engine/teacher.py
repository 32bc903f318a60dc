"""The teacher of distillation. Its blocks read each rollout once, and leave only hidden states.

Every process keeps its output layer beside the policy, to make logits of those a chunk at a time.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from onetrunk.core.errors import UsageError
from onetrunk.core.ops.precision import Numerics, Precision
from onetrunk.core.types import PerToken, Sequences, Teaching, Text
from onetrunk.engine import ranks
from onetrunk.engine.backends.load import ShardLoader
from onetrunk.engine.config import FrozenModelConfig
from onetrunk.engine.frozen import FrozenModel
from onetrunk.engine.memory.budget import Budget
from onetrunk.engine.memory.job import ScorerFootprint
from onetrunk.engine.microbatches import read_share
from onetrunk.engine.splitting import assign_by_prompt, list_in_order, make_pieces, stack_in_order
from onetrunk.model.footprint.generator import GeneratorFootprint
from onetrunk.model.loading import hub
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.turn_ends import declared_ends
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.network.network import Pass
from onetrunk.model.network.passes import LogProbPass, StatesPass
from onetrunk.model.network.trunk import Roles, Trunk
from onetrunk.model.network.twin import copy_head

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_KEY = "method.teacher"


class _Head(NamedTuple):
    network: LanguageModel


class Teacher:
    """It is checked when built, and ready after `load`."""

    def __init__(
        self, config: FrozenModelConfig, student: GeneratorSource, device: torch.device
    ) -> None:
        self._source = source = GeneratorSource(config.settings, _KEY)
        if source.is_stored_classifier:
            raise UsageError(f"{_KEY}: {config.model!r} is a classifier, and not a language model.")
        if mismatch := source.find_mismatch(student):
            raise UsageError(
                f"{_KEY}: a teacher reads the student's tokens, but {config.model!r} {mismatch}. "
                "Choose a model of the student's family."
            )
        self._device = device
        self._model = FrozenModel[Trunk](_KEY, config, source, device)

    def compare_ends(self, student: GeneratorSource, stop_ids: Iterable[int]) -> None:
        """Warn if the student would learn to end with tokens that do not stop it."""
        own, theirs = _list_ends(self._source), {*_list_ends(student), *stop_ids}
        if own and theirs.isdisjoint(own):
            logger.warning(
                f"{_KEY} ends a response with other tokens than the student, which will learn to "
                f"write them and go on. Set generation.stop_ids to {own}."
            )

    def check(self, text: Text, new_tokens: int) -> None:
        try:
            self._source.check(text, new_tokens)
        except UsageError as error:
            raise UsageError(f"{_KEY}: {error}") from error

    def scorer_footprints(self, precision: Precision) -> list[ScorerFootprint]:
        numerics = self._model.numerics(precision)
        footprint = GeneratorFootprint(self._source, None, numerics)
        return [ScorerFootprint(footprint, 0, numerics.device, self._model.can_move, teaches=True)]

    def load(self, budget: Budget, precision: Precision, _is_legacy: bool = False) -> None:
        heads: list[_Head] = []

        def build(numerics: Numerics) -> Trunk:
            shares = budget.plan.share_prompts and not hub.rescaling_length(self._source.config)
            trunk = Trunk(self._source, Roles(trains=False), numerics, shares_prompts=shares)
            heads.append(_Head(copy_head(trunk.network.policy, {})))
            return trunk

        self._budget = budget
        self._model.load(build, budget, precision)
        if not all(ranks.all_gather(bool(heads))):
            loader = ShardLoader(lambda _: heads[0], Numerics(self._device), is_given=False)
            loader.deliver(loader.built.network.parameters())
            heads = [loader.built]
        self._head = heads[0].network.to(self._device)

    def teach(self, sequences: Sequences) -> Sequences:
        """Add what gives the teacher's whole distribution at each sampled token."""
        states = list_in_order(self._read(sequences, StatesPass))
        return replace(sequences, teaching=Teaching(states, self._head.logits))

    def logprobs(self, sequences: Sequences, temperature: float) -> PerToken:
        def make_pass(part: Sequences) -> LogProbPass:
            return LogProbPass(part, temperature, self._budget.plan.head_tokens)

        parts = self._read(sequences, make_pass)
        return stack_in_order([(rows, own.logprobs.to(self._device)) for rows, own in parts])

    def _read(
        self, sequences: Sequences, make_pass: Callable[[Sequences], Pass[Result]]
    ) -> list[tuple[list[int], Result]]:
        def read_own(share: list[int]) -> list[tuple[list[int], Result]]:
            network, tokens = self._model.built.network, self._budget.plan.micro_batch_tokens
            model, paths = network.policy, network.policy.fast_paths
            # Without the allowed sets and the frozen states, which are the student's.
            mask = sequences.mask.to(model.device)
            bare = replace(sequences, mask=mask, allowed=None, frozen=None, teaching=None)
            pieces = make_pieces(bare.examples, paths.shared_prompts, paths.packing)

            def work(batch: list[int]) -> Result:
                return network(make_pass(bare.select(batch)))

            return read_share(network, pieces, share, tokens, work, [model])

        def read() -> list[tuple[list[int], Result]]:
            pieces = make_pieces(sequences.examples, self._budget.plan.share_prompts, False)
            shares = assign_by_prompt(pieces, ranks.world.count)
            return [part for _, parts in self._model.read(shares, read_own) for part in parts]

        return read() if self._model.is_divided else ranks.on_rank_zero(read)


def _list_ends(source: GeneratorSource) -> list[int]:
    owners = source.generation_defaults(), source.config.get_text_config(), source.tokenizer
    return list(dict.fromkeys([*declared_ends(*owners), *source.end_of_turn_ids]))
