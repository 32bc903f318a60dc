"""The kind of training that a config asks for."""

import torch

from onetrunk.config.schema import Config
from onetrunk.launchers.squaring import squared
from onetrunk.methods.dpo import DPOConfig
from onetrunk.methods.ilql import ILQLConfig
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFTConfig
from onetrunk.runtime.hardware import default_device, device_named
from onetrunk.runtime.verdict import Verdict
from onetrunk.training.base import Training
from onetrunk.training.fitting import fitted
from onetrunk.training.online import OnlineTraining
from onetrunk.training.reward import RewardTraining
from onetrunk.training.supervised import PreferenceTraining, QTraining, SupervisedTraining


def prepared(config: Config, device: torch.device) -> Training:
    """Checked, and without weights."""
    match config.method:
        case SFTConfig():
            return SupervisedTraining(config, device)
        case RewardModellingConfig() as method:
            return RewardTraining(config, method, device)
        case DPOConfig():
            return PreferenceTraining(config, device)
        case ILQLConfig() as method:
            return QTraining(config, method, device)
        case method:
            assert isinstance(method, OnlineConfig)
            return OnlineTraining(config, method, device)


def plan_training(config: Config, device: str | None, processes: int | None = None) -> Verdict:
    processes = processes or config.distributed.processes
    config, setup = squared(config, processes)
    training = prepared(config, device_named(device, default_device()))
    return fitted(training, setup, processes, imagined=True)
