"""trlX's config and its defaults. Scripts change sections in place, so they are dataclasses."""

import json
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from onetrunk.config.yaml_loader import read_sections
from onetrunk.core.errors import UsageError, suggest

Keywords = dict[str, Any]


_SAMPLING = {"max_new_tokens": 40, "do_sample": True, "top_k": 0, "top_p": 1.0}


@dataclass
class _Section:
    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Build the section. Unknown keys are kept, for training to convert or to list."""
        known = {each.name: each for each in fields(cls)}
        for name, each in known.items():
            if name not in config and each.default is each.default_factory is MISSING:
                raise UsageError(f"{cls.__name__} needs the key {name!r}.")
        section = cls(**{name: config[name] for name in config if name in known})
        vars(section).update(config)
        return section


@dataclass
class TrainConfig(_Section):
    total_steps: int
    seq_length: int
    epochs: int
    batch_size: int
    checkpoint_interval: int | None = None
    eval_interval: int | None = None
    pipeline: str | None = None
    trainer: str | None = None
    trainer_kwargs: Keywords = field(default_factory=dict)
    project_name: str | None = None
    run_name: str | None = None
    entity_name: str | None = None
    group_name: str | None = None
    checkpoint_dir: str | None = None
    rollout_logging_dir: str | None = None
    save_best: bool | None = None
    save_optimizer: bool | None = None
    resume_from_checkpoint: str | None = None
    tracker: str | None = None
    logging_dir: str | None = None
    tags: list[str] = field(default_factory=list)
    seed: int = 1000
    minibatch_size: int | None = None


@dataclass
class ModelConfig(_Section):
    model_path: str
    model_arch_type: str = "causal"
    num_layers_unfrozen: int = -1
    peft_config: Any = None
    model_extra_configs: Keywords = field(default_factory=dict)


@dataclass
class TokenizerConfig(_Section):
    tokenizer_path: str
    padding_side: str | None = None
    truncation_side: str = "right"
    tokenizer_extra_configs: Keywords = field(default_factory=dict)


@dataclass
class OptimizerConfig(_Section):
    name: str
    kwargs: Keywords = field(default_factory=dict)


@dataclass
class SchedulerConfig(_Section):
    name: str
    kwargs: Keywords = field(default_factory=dict)


@dataclass
class PPOConfig(_Section):
    name: str = "PPOConfig"
    ppo_epochs: int = 4
    num_rollouts: int = 128
    chunk_size: int | None = None
    init_kl_coef: float = 0.001
    target: float | None = None
    horizon: int | None = None
    gamma: float = 1
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 1
    scale_reward: str | None = None
    ref_mean: float | None = None
    ref_std: float | None = None
    cliprange_reward: float | None = 10
    gen_kwargs: Keywords = field(default_factory=dict)
    gen_experience_kwargs: Keywords | None = None
    num_value_layers_unfrozen: int = 0


@dataclass
class ILQLConfig(_Section):
    name: str = "ILQLConfig"
    tau: float = 0.7
    gamma: float = 0.99
    cql_scale: float = 0.1
    awac_scale: float = 1
    alpha: float = 0.001
    beta: float = 0
    steps_for_target_q_sync: int = 5
    two_qs: bool = True
    gen_kwargs: Keywords = field(default_factory=dict)


@dataclass
class SFTConfig(_Section):
    name: str = "SFTConfig"
    gen_kwargs: Keywords = field(default_factory=dict)


@dataclass
class RFTConfig(_Section):
    name: str = "RFTConfig"
    gen_kwargs: Keywords = field(default_factory=dict)
    start_percentile: float = 0.7
    end_percentile: float = 0.95
    n_improve_steps: int = 4
    n_generations_per_prompt: int = 32


_METHODS: dict[str, type[_Section]] = {
    kind.__name__.lower(): kind for kind in (PPOConfig, ILQLConfig, SFTConfig, RFTConfig)
}
_SECTIONS: dict[str, type[_Section]] = {
    "model": ModelConfig,
    "optimizer": OptimizerConfig,
    "scheduler": SchedulerConfig,
    "tokenizer": TokenizerConfig,
    "train": TrainConfig,
}


@dataclass
class TRLConfig:
    method: Any
    model: ModelConfig
    optimizer: OptimizerConfig
    scheduler: SchedulerConfig
    tokenizer: TokenizerConfig
    train: TrainConfig

    @classmethod
    def load_yaml(cls, yml_fp: str | os.PathLike[str]) -> Self:
        return cls.from_dict(read_sections(Path(yml_fp)))

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        names = ["method", *_SECTIONS]
        for name in config.keys() - names:
            raise UsageError(f"{name}: a TRLConfig has no such section. {suggest(name, names)}")
        for name in names:
            if not isinstance(config.get(name), Mapping):
                raise UsageError(f"{name}: a TRLConfig needs this section.")
        if (method := str(config["method"].get("name")).lower()) not in _METHODS:
            raise UsageError(f"method.name: {method} is not supported. {suggest(method, _METHODS)}")
        kinds = {"method": _METHODS[method], **_SECTIONS}
        sections: Any = {name: kind.from_dict(config[name]) for name, kind in kinds.items()}
        return cls(**sections)

    def to_dict(self) -> dict[str, Keywords]:
        return {name: deepcopy(vars(section)) for name, section in vars(self).items()}

    def evolve(self, **sections: Keywords) -> Self:
        """Return a copy with some keys changed, as in `evolve(train={"seed": 1})`."""
        return self.update(self, sections)

    @classmethod
    def update(cls, baseconfig: "TRLConfig | Mapping[str, Any]", config: Mapping[str, Any]) -> Self:
        """Return a copy with the changes in `config`, whose keys are nested or dotted."""
        base = baseconfig if isinstance(baseconfig, TRLConfig) else cls.from_dict(baseconfig)
        sections = base.to_dict()
        _change(sections, config, ())
        return cls.from_dict(sections)

    def __str__(self) -> str:
        return json.dumps(self.to_dict(), indent=4, default=str)


def _change(holder: Keywords, changes: Mapping[str, Any], path: tuple[str, ...]) -> None:
    for key, value in changes.items():
        name, dot, rest = key.partition(".")
        value = {rest: value} if dot else value
        if len(path) < 2 and name not in holder:  # any keyword may be added below that
            where = ".".join([*path, name])
            raise UsageError(f"{where}: a TRLConfig has no such key. {suggest(name, holder)}")
        if isinstance(value, Mapping) and (dot or isinstance(holder.get(name), dict)):
            holder[name] = holder.get(name) or {}
            _change(holder[name], value, (*path, name))
        else:
            holder[name] = value


def default_ppo_config() -> TRLConfig:
    config = _build_default("PPO", 3e-5, _SAMPLING, batch_size=32, total_steps=10_000)
    return config.evolve(model={"model_path": "lvwerra/gpt2-imdb", "num_layers_unfrozen": 2})


def default_ilql_config() -> TRLConfig:
    guided = {"max_new_tokens": 56, "top_k": 20, "beta": 1, "temperature": 1.0}
    return _build_default(
        "ILQL", 5e-5, guided, batch_size=128, seq_length=64, checkpoint_interval=1000
    )


def default_sft_config() -> TRLConfig:
    return _build_default("SFT", 1e-4, _SAMPLING, batch_size=8)


def _build_default(method: str, lr: float, generation: dict[str, Any], **train: int) -> TRLConfig:
    adam = {"lr": lr, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 1e-6}
    lengths = {"seq_length": 1024, "epochs": 100, "total_steps": 1000}
    intervals = {"eval_interval": 100, "checkpoint_interval": 10_000}
    return TRLConfig.from_dict(
        {
            "method": {"name": f"{method}Config", "gen_kwargs": dict(generation)},
            "model": {"model_path": "gpt2"},
            "tokenizer": {"tokenizer_path": "gpt2"},
            "optimizer": {"name": "adamw", "kwargs": adam},
            "scheduler": {"name": "cosine_annealing", "kwargs": {"T_max": 1e12, "eta_min": lr}},
            "train": lengths | intervals | train,
        }
    )
