"""The learning rate as a function of the step, so that it has no state."""

import math

from onetrunk.runtime.config import OptimizerConfig


def lr_factor(config: OptimizerConfig, step: int, steps: int) -> float:
    """For `step` from 1. The first step after warm-up has the full rate; 0 follows the last."""
    if step <= config.warmup_steps:
        return step / (config.warmup_steps + 1)
    if config.schedule in (None, "constant"):
        return 1.0
    done = min((step - 1 - config.warmup_steps) / max(steps - config.warmup_steps, 1), 1.0)
    return 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
