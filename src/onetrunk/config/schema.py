"""The whole config. Each section is defined beside the code that it governs."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from onetrunk.data.config import DataConfig
from onetrunk.decode.config import GenerationConfig
from onetrunk.methods.ppo import PPOConfig
from onetrunk.model.config import ModelConfig
from onetrunk.rewards.config import RewardConfig
from onetrunk.runtime.config import MemoryConfig, OptimizerConfig
from onetrunk.section import Section

_DEFAULT_LR = {"full": 1e-5, "top_layers": 3e-5, "lora": 1e-4}


class RunConfig(Section):
    dir: Annotated[Path, AfterValidator(Path.expanduser)] | None = None  # a new folder under runs/
    steps: PositiveInt = 100
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    eval_every: PositiveInt | None = None  # there is always one before and one after training


class Config(Section):
    model: ModelConfig
    data: DataConfig
    method: PPOConfig
    rewards: Annotated[list[RewardConfig], Field(min_length=1)]
    generation: GenerationConfig = GenerationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    memory: MemoryConfig = MemoryConfig()
    run: RunConfig = RunConfig()

    @model_validator(mode="after")
    def _has_data_to_evaluate(self) -> Self:
        if self.run.eval_every is not None and self.data.eval is None:
            raise ValueError("run.eval_every needs held-out prompts in data.eval")
        return self

    @property
    def learning_rate(self) -> float:
        if self.optimizer.lr is not None:
            return self.optimizer.lr
        model = self.model
        return _DEFAULT_LR["lora" if model.lora else "top_layers" if model.top_layers else "full"]
