"""What a method of your own is made of. Provisional: it may change between releases."""

from onetrunk.core.types import Outputs, Terms
from onetrunk.methods.a2c import A2C, A2CConfig
from onetrunk.methods.base import OfflineMethod, PairwiseMethod, Targets
from onetrunk.methods.distill import Distill, DistillConfig
from onetrunk.methods.dpo import DPO, DPOConfig
from onetrunk.methods.grpo import GRPO, GRPOConfig
from onetrunk.methods.ilql import ILQL, ILQLConfig
from onetrunk.methods.kto import KTO, KTOConfig
from onetrunk.methods.nlpo import NLPOConfig
from onetrunk.methods.online import Experience, OnlineConfig, OnlineMethod, Reads
from onetrunk.methods.ppo import PPO, PPOConfig
from onetrunk.methods.reinforce_pp import ReinforcePlusPlus, ReinforcePlusPlusConfig
from onetrunk.methods.reward import RewardModelling, RewardModellingConfig
from onetrunk.methods.rft import RFT, RFTConfig
from onetrunk.methods.rloo import RLOO, RLOOConfig
from onetrunk.methods.sft import SFT, SFTConfig
from onetrunk.methods.trpo import TRPO, TRPOConfig

__all__ = [
    "A2C",
    "DPO",
    "GRPO",
    "ILQL",
    "KTO",
    "PPO",
    "RFT",
    "RLOO",
    "SFT",
    "TRPO",
    "A2CConfig",
    "DPOConfig",
    "Distill",
    "DistillConfig",
    "Experience",
    "GRPOConfig",
    "ILQLConfig",
    "KTOConfig",
    "NLPOConfig",
    "OfflineMethod",
    "OnlineConfig",
    "OnlineMethod",
    "Outputs",
    "PPOConfig",
    "PairwiseMethod",
    "RFTConfig",
    "RLOOConfig",
    "Reads",
    "ReinforcePlusPlus",
    "ReinforcePlusPlusConfig",
    "RewardModelling",
    "RewardModellingConfig",
    "SFTConfig",
    "TRPOConfig",
    "Targets",
    "Terms",
]
