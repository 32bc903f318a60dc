"""The kind of training that a config asks for."""

from onetrunk.config.schema import Config
from onetrunk.methods.reward import RewardModellingConfig
from onetrunk.methods.sft import SFTConfig
from onetrunk.training.base import Training
from onetrunk.training.online import OnlineTraining
from onetrunk.training.reward import RewardTraining
from onetrunk.training.supervised import SupervisedTraining


def start_training(config: Config) -> Training:
    match config.method:
        case SFTConfig():
            return SupervisedTraining(config)
        case RewardModellingConfig() as method:
            return RewardTraining(config, method)
        case method:
            return OnlineTraining(config, method)
