"""The whole config. Each section is defined beside the code that it governs."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import torch
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    Tag,
    ValidationError,
    model_validator,
)

from onetrunk.core.config_base import Section
from onetrunk.core.user_code import is_reference
from onetrunk.data.config import DataConfig
from onetrunk.engine.config import (
    DistributedConfig,
    FrozenModelConfig,
    MemoryConfig,
    OptimizerConfig,
    SpeedConfig,
)
from onetrunk.engine.frozen import frozen_numerics
from onetrunk.methods.a2c import A2CConfig
from onetrunk.methods.base import GUIDANCE_KEYS, HEAD_KEYS, MethodConfig, OfflineConfig
from onetrunk.methods.distill import DistillConfig
from onetrunk.methods.dpo import DPOConfig
from onetrunk.methods.grpo import GRPOConfig
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.kto import KTOConfig
from onetrunk.methods.nlpo import NLPOConfig
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.own import by_reference, own_method
from onetrunk.methods.ppo import PPOConfig
from onetrunk.methods.reinforce_pp import ReinforcePlusPlusConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.rft import RFTConfig
from onetrunk.methods.rloo import RLOOConfig
from onetrunk.methods.sft import SFTConfig
from onetrunk.methods.trpo import TRPOConfig
from onetrunk.model.config import ModelConfig
from onetrunk.monitoring.config import CallbackConfig, TrackerConfig
from onetrunk.sampling.config import GenerationConfig, SamplerConfig
from onetrunk.sampling.episodes.config import EnvironmentConfig
from onetrunk.scoring.evaluation.config import EvaluationConfig, is_perplexity
from onetrunk.scoring.rewards.config import ClassifierRewardConfig, JudgeConfig, RewardConfig

METHODS: dict[str, type[MethodConfig]] = {
    "sft": SFTConfig,
    "reward": RewardModellingConfig,
    "ppo": PPOConfig,
    "nlpo": NLPOConfig,
    "a2c": A2CConfig,
    "trpo": TRPOConfig,
    "grpo": GRPOConfig,
    "rloo": RLOOConfig,
    "reinforce_pp": ReinforcePlusPlusConfig,
    "rft": RFTConfig,
    "distill": DistillConfig,
    "dpo": DPOConfig,
    "kto": KTOConfig,
    "ilql": ILQLConfig,
}
OWN_METHOD = "<file.py:Class>"


def _method_tag(method: Any) -> str:
    name = method.get("name") if isinstance(method, Mapping) else getattr(method, "name", "")
    return OWN_METHOD if is_reference(name) else f"<{name}>"


if TYPE_CHECKING:
    Method = OnlineConfig | OfflineConfig
else:
    Method = Annotated[
        reduce(or_, (Annotated[kind, Tag(f"<{name}>")] for name, kind in METHODS.items()))
        | Annotated[Any, PlainValidator(own_method), Tag(OWN_METHOD)],
        Discriminator(
            _method_tag,
            custom_error_type="method_name",
            custom_error_message=f"should be a section whose name is one of {', '.join(METHODS)}",
        ),
        BeforeValidator(by_reference),
    ]


class RunConfig(Section):
    dir: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """The run folder; by default a new `runs/METHOD-N`. One that already holds a run needs
    `--resume` or `--overwrite`."""
    steps: PositiveInt | None = None
    """Rounds of sampling and updates, 100 by default. For an offline method, optimizer steps."""
    epochs: PositiveFloat | None = None
    """For offline methods; 1 without `steps`. With both keys, the first that is reached ends the
    run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides new weights, the order of the rows and every draw."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. There is also one before and one after training."""
    save_every: PositiveInt | None = None
    """Steps between checkpoints. By default there is one every 15 minutes."""
    keep_checkpoints: NonNegativeInt = 2
    """The newest so many stay, and that of the best evaluation. 0 writes none."""
    max_non_finite_steps: PositiveInt = 5
    """So many steps in a row without a finite gradient stop the run."""

    @model_validator(mode="after")
    def _keeps_what_it_saves(self) -> Self:
        if self.save_every and not self.keep_checkpoints:
            raise ValueError("save_every has no effect when keep_checkpoints is 0")
        return self


class Settings(Section):
    """The sections that using a model needs as much as training it."""

    data: DataConfig
    """The rows, and how they become text. See [Data](data.md)."""
    rewards: list[RewardConfig] = []
    """A list whose entries are summed by their weights. See [Rewards](rewards.md)."""
    generation: GenerationConfig = GenerationConfig()
    """How responses are sampled."""
    sampler: SamplerConfig = SamplerConfig()
    """What samples them. See [Samplers](samplers.md)."""
    environment: EnvironmentConfig | None = None
    """Tools or an environment that answer the model. See [Episodes](episodes.md)."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """What is measured on held-out rows. See [Evaluation](evaluation.md)."""
    memory: MemoryConfig = MemoryConfig()
    """How the work is split. See [Memory](memory.md#the-memory-section)."""
    speed: SpeedConfig = SpeedConfig()
    """Faster ways to the same result. See [Speed](speed.md)."""

    @property
    def evaluation_generation(self) -> GenerationConfig:
        return self.evaluation.generation.applied_to(self.generation)

    @model_validator(mode="before")
    @classmethod
    def _factory_needs_no_data(cls, given: Any) -> Any:
        environment = given.get("environment") if isinstance(given, dict) else None
        has_factory = isinstance(environment, Mapping | Section) and dict(environment).get(
            "factory"
        )
        if has_factory and isinstance(data := given.get("data", {}), dict):
            return given | {"data": {"train": None} | data}
        return given

    @model_validator(mode="after")
    def _episodes_can_run(self) -> Self:
        if self.data.train is None:
            if not (self.environment and self.environment.factory):
                raise ValueError("data.train: this key is required")
            idle = ["max_rows", "encoding", "prepare", "columns", "strip", "template"] * (
                not self.data.eval
            )
            for key in filter(lambda key: getattr(self.data, key), idle):
                raise ValueError(f"data.{key}: there are no rows, since data.train is not set")
        if self.environment and self.evaluation.generation.beams not in (None, 1):
            raise ValueError("evaluation.generation.beams: episodes are sampled, or greedy")
        return self

    @model_validator(mode="after")
    def _evaluation_can_generate(self) -> Self:
        try:
            self.evaluation.require_variety(self.evaluation_generation)
        except ValidationError as error:
            raise ValueError(
                f"evaluation.generation: {error.errors()[0]['ctx']['error']}"
            ) from None
        return self

    def is_set(self, key: str) -> bool:
        """Tell whether a dotted key differs from its default."""
        *sections, name = key.split(".")
        section: Any = reduce(getattr, sections, self)
        return _values(getattr(section, name)) != _values(type(section).model_fields[name].default)


class Config(Settings):
    model: ModelConfig
    """The model, and which of its weights train. See [Config](config.md#model)."""
    method: Method
    """What is learned, and how. [Methods](methods.md) has the mathematics and its symbols."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The rate, its schedule and AdamW's settings."""
    distributed: DistributedConfig = DistributedConfig()
    """The processes, and what they divide. See [Many devices](many-devices.md)."""
    run: RunConfig = RunConfig()
    """How long it trains, and what it keeps. See [Checkpoints](checkpoints.md)."""
    trackers: list[TrackerConfig] = []
    """A list of services that get the metrics too. See [Trackers](trackers.md)."""
    callbacks: list[CallbackConfig] = []
    """A list of your own hooks. See [Python](python.md#callbacks)."""

    @property
    def resolved_optimizer(self) -> OptimizerConfig:
        """The optimizer section, with the method's own defaults filled in."""
        lr = self.method.default_lr[self.model.way_of_training]
        defaults = {"lr": lr, "schedule": self.method.default_schedule}
        unset = {key: v for key, v in defaults.items() if getattr(self.optimizer, key) is None}
        return self.optimizer.model_copy(update=unset)

    def resolved(self, device: torch.device) -> Self:
        """Return a copy with every default that depends on the method or the device filled in."""
        asked = self.model.precision

        def settle(entry: FrozenModelConfig) -> FrozenModelConfig:
            precision = frozen_numerics(entry, device, asked).precision
            return entry.model_copy(update={"precision": precision})

        rewards = [
            settle(entry) if isinstance(entry, ClassifierRewardConfig) else entry
            for entry in self.rewards
        ]
        method = self.method
        if isinstance(method, DistillConfig):
            method = method.model_copy(update={"teacher": settle(method.teacher)})
        model = self.model.model_copy(update={"precision": self.model.numerics(device).precision})
        sections = {"model": model, "method": method, "rewards": rewards}
        config = self.model_copy(update=sections | {"optimizer": self.resolved_optimizer})
        return reduce(_reset_key, self.idle_keys, config)

    @property
    def idle_keys(self) -> dict[str, str]:
        """Keys that are set although the method has no use for them, and what to say of each."""
        return {
            key: for_other_methods(
                self.method.label, [name for name, kind in METHODS.items() if kind.takes(key)]
            )
            for key in self.method.unused_keys
            if self.is_set(key)
        }

    def models(self) -> dict[str, Any]:
        """Return every model and tokenizer that the config names, by key."""
        named = {
            "model.name": self.model.name,
            "model.tokenizer": self.model.tokenizer,
            "method.critic_from": getattr(self.method, "critic_from", None),
        }
        if isinstance(self.method, DistillConfig):
            named["method.teacher.model"] = self.method.teacher.model
        lists: dict[str, list[Any]] = {
            "rewards": self.rewards,
            "evaluation.metrics": self.evaluation.metrics,
        }
        for key, entries in lists.items():
            named |= {
                f"{key}.{at}.model": getattr(entry, "model", None)
                for at, entry in enumerate(entries)
                if not isinstance(entry, JudgeConfig)  # whose model is a name on its server
            }
        return {key: model for key, model in named.items() if model is not None}

    @model_validator(mode="after")
    def _method_uses_every_key(self) -> Self:
        for key, reason in self.idle_keys.items():
            if key not in (*GUIDANCE_KEYS, *HEAD_KEYS):
                raise ValueError(f"{key}: {reason}")
        return self

    @model_validator(mode="after")
    def _quantized_weights_stay_frozen(self) -> Self:
        if self.model.quantization and not self.model.lora:
            raise ValueError("model.quantization: quantised weights cannot train. Set model.lora")
        return self

    @model_validator(mode="after")
    def _online_method_can_sample(self) -> Self:
        if not isinstance(self.method, OnlineConfig):
            return self
        if self.sampler.engine == "vllm" and self.method.token_mask:
            raise ValueError("sampler.engine: vLLM cannot sample through NLPO's mask. Use local")
        has_rewards = self.rewards or (self.environment and self.environment.factory)
        if self.method.learns_from_rewards and not has_rewards:
            raise ValueError(f"rewards: {self.method.name} needs at least one reward")
        if self.generation.temperature == 0:
            raise ValueError(
                f"generation.temperature: {self.method.name} learns from samples, so it has to be "
                "above 0. Greedy decoding and beams belong in evaluation.generation"
            )
        generation, masks = self.generation, getattr(self.method, "mask_unfinished", False)
        if masks and generation.min_new_tokens >= generation.max_new_tokens:
            raise ValueError(
                "method.mask_unfinished: generation.min_new_tokens lets no response finish, so "
                "none would be learned from"
            )
        reads_completions = any(map(is_perplexity, self.evaluation.metrics))
        if self.data.max_completion_tokens is not None and not reads_completions:
            raise ValueError(
                "data.max_completion_tokens: it shortens the data's completions, which "
                f"{self.method.name} does not learn from. Use generation.max_new_tokens"
            )
        return self


def for_other_methods(method: str, takers: list[str]) -> str:
    return f"{method} does not take this key. It is for: {', '.join(takers)}"


def _reset_key(section: Any, key: str) -> Any:
    name, _, rest = key.partition(".")
    default = type(section).model_fields[name].default
    value = _reset_key(getattr(section, name), rest) if rest else default
    return section.model_copy(update={name: value})


def _values(value: Any) -> Any:
    return dict(value) if isinstance(value, Section) else value
