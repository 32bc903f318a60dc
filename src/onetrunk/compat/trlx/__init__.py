"""trlX's interface on onetrunk: `from onetrunk.compat import trlx`."""

from onetrunk.compat.trlx.configs import (
    ILQLConfig,
    ModelConfig,
    OptimizerConfig,
    PPOConfig,
    RFTConfig,
    SchedulerConfig,
    SFTConfig,
    TokenizerConfig,
    TrainConfig,
    TRLConfig,
    default_ilql_config,
    default_ppo_config,
    default_sft_config,
)
from onetrunk.compat.trlx.training import train

__all__ = [
    "ILQLConfig",
    "ModelConfig",
    "OptimizerConfig",
    "PPOConfig",
    "RFTConfig",
    "SFTConfig",
    "SchedulerConfig",
    "TRLConfig",
    "TokenizerConfig",
    "TrainConfig",
    "default_ilql_config",
    "default_ppo_config",
    "default_sft_config",
    "train",
]
