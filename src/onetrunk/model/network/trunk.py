"""Building the network for training from a model source, and saving it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from onetrunk.core.files import writing
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.config import CriticKind
from onetrunk.model.fast_paths.verify import enable_fast_paths
from onetrunk.model.loading import hub
from onetrunk.model.loading.adapter_base import record_base
from onetrunk.model.loading.generator import GeneratorSource, generator_class
from onetrunk.model.loading.prepare import prepare_generator, trains_all
from onetrunk.model.loading.saving import keep_as_stored, write_model
from onetrunk.model.loading.serving import Part, write_part
from onetrunk.model.loading.staging import staging
from onetrunk.model.loading.trainable import has_adapter, without_wrapper
from onetrunk.model.loading.turn_ends import declare_turn_ends, declared_ends, find_rows_to_train
from onetrunk.model.loading.weights import load_weights_into
from onetrunk.model.network.critic import RewardCritic
from onetrunk.model.network.language_model import LanguageModel
from onetrunk.model.network.network import Critic, Network, ValueHead
from onetrunk.model.network.q_heads import QHeads
from onetrunk.model.network.twin import copy_for_critic, refreshable_snapshot, snapshot

logger = logging.getLogger(__name__)

# In a folder of its own, since some loaders take every weights file beside the model's.
CRITIC_FILE = Path("critic", "critic.safetensors")
CRITIC_PARTS = ("critic.", "value_head.", "q_heads.")  # how the names of its weights begin


@dataclass(frozen=True)
class Roles:
    """What a method wants beside the policy."""

    trains: bool = True
    reference: bool = False
    mask_policy: bool = False
    critic: CriticKind | RewardCritic | None = None
    q_heads: bool = False
    optimizes_policy: bool = True  # otherwise the optimizer is the critic's alone


class Trunk:
    def __init__(
        self,
        source: GeneratorSource,
        roles: Roles,
        numerics: Numerics,
        *,
        shares_prompts: bool = False,
        shares_cache: bool = False,
        graphs: bool = False,
        refills: bool = False,
    ) -> None:
        """The keywords ask for fast paths that only some jobs have a use for."""
        self.tokenizer = source.tokenizer
        self._base_is_stored = source.base_is_stored
        training = source.settings if roles.trains else None
        stored = numerics.for_loading(trains_all(training))
        loaded, _ = source.load_as(generator_class(source), stored)
        inner = without_wrapper(loaded)
        self._has_own_defaults = declare_turn_ends(inner, source) or bool(source.adapter_defaults)
        rows = find_rows_to_train(inner, source) if roles.trains else []
        self.model, anatomy = prepare_generator(loaded, training, numerics, rows)
        self._stored_files = source.stored_files
        self._unrounds = numerics.is_mixed and not source.settings.is_legacy
        # A loaded adapter may have replaced the base's embedding and head by its own.
        self._saves_tables = bool(source.adapter_files and source.adapter_files.has_base_tables)
        leans_on_base = has_adapter(self.model) and source.base_is_stored and roles.trains
        self._base_weights = source.base_files.weights() if leans_on_base else None
        policy, self.fast_paths = enable_fast_paths(
            inner,
            anatomy,
            numerics,
            roles.mask_policy,
            shares_prompts,
            graphs,
            shares_cache,
            refills,
        )
        q_heads = None
        if roles.q_heads:
            q_heads = QHeads(anatomy.width, source.vocabulary, numerics).to(policy.device)
        self.network = Network(
            policy,
            snapshot(policy, numerics.dtype) if roles.reference else None,
            refreshable_snapshot(policy, numerics.dtype) if roles.mask_policy else None,
            _build_critic(policy, roles, numerics, shares_prompts),
            q_heads,
            roles.optimizes_policy,
        )
        self._critic_origin = roles.critic.name if isinstance(roles.critic, RewardCritic) else ""
        if (roles.critic or roles.q_heads) and (file := source.find_beside_weights(CRITIC_FILE)):
            self._load_critic(file)

    @property
    def stop_ids(self) -> set[int]:
        """Every end token that the model or its tokenizer declares."""
        owners = (self.model.generation_config, self.model.config.get_text_config(), self.tokenizer)
        return set(declared_ends(*owners))

    def save(
        self, folder: Path, critic: Mapping[str, Tensor] | None = None, origin: str = ""
    ) -> None:
        """Save the model, tokenizer and critic. `critic` and `origin` replace its own critic."""
        if critic is None:
            critic, origin = self._critic_weights(), self._critic_origin
        critic = {name: weight.detach().contiguous() for name, weight in critic.items()}
        with staging(folder) as stage:
            write_model(self.model, stage, self._base_is_stored, self._saves_tables)
            if self._has_own_defaults:  # which peft does not save
                defaults = without_wrapper(self.model).generation_config
                defaults.to_json_file(stage / "generation_config.json")
            self.tokenizer.save_pretrained(stage)
            keep_as_stored(self.model, stage, self._stored_files, self._unrounds)
            if self._base_weights:
                record_base(stage, self._base_weights)
            if critic:
                (stage / CRITIC_FILE).parent.mkdir()
                metadata = {"format_version": "1", "started_from": origin}
                save_file(critic, stage / CRITIC_FILE, metadata)

    def export(self, folder: Path, part: Part, dtype: torch.dtype) -> None:
        """Write what an inference engine loads."""
        with writing(folder):
            write_part(self.model, folder, part, dtype)
            if part != "adapter":
                self.tokenizer.save_pretrained(folder)
                keep_as_stored(self.model, folder, self._stored_files, unrounds=False)

    def saves(self, name: str) -> bool:
        """Whether `save` may read this weight of the network."""
        is_in_base = self._base_weights is not None and ".base_layer." in name
        # The adapters of a mixture's experts are nested, so one is the other's base layer.
        is_in_base &= not (self._saves_tables or ".lora_" in name or name.endswith(".bias"))
        return name.startswith(("policy.", *CRITIC_PARTS)) and not is_in_base

    def _critic_weights(self) -> dict[str, nn.Parameter]:
        # A shared weight is listed once, under the policy.
        return {
            name: weight
            for name, weight in self.network.named_parameters()
            if name.startswith(CRITIC_PARTS) and (weight.requires_grad or "q_heads." in name)
        }

    def _load_critic(self, path: Path) -> None:
        stored, weights = load_file(path), self._critic_weights()
        with safe_open(path, "pt") as file:
            origin = file.metadata().get("started_from", "")
        fits = {k: v.shape for k, v in stored.items()} == {k: v.shape for k, v in weights.items()}
        if not fits or origin != self._critic_origin:
            logger.warning(f"The critic in {path.parent} is of another kind. Starting a new one.")
            return
        load_weights_into(weights, stored)


def has_q_heads(source: GeneratorSource) -> bool:
    if (path := source.find_beside_weights(CRITIC_FILE)) is None:
        return False
    with hub.loading(source.key, source.name), safe_open(path, "pt") as file:
        return any(name.startswith("q_heads.") for name in file.offset_keys())


def _build_critic(
    policy: LanguageModel, roles: Roles, numerics: Numerics, shares_prompts: bool
) -> Critic | None:
    if isinstance(roles.critic, RewardCritic):
        return roles.critic.load(numerics, shares_prompts)
    if roles.critic is None:
        return None
    trunk = copy_for_critic(policy) if roles.critic == "separate" else None
    return Critic(trunk, ValueHead.untrained(policy.anatomy.width, policy.device))
