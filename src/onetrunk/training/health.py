"""Signs that an online run is not learning, each of which is pointed out once."""

import logging
from collections import deque

from onetrunk.core.types import Metrics
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.policy_gradient import PolicyGradientConfig
from onetrunk.sampling.config import GenerationConfig

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_RUNAWAY_STEPS = 3
_RUNAWAY_TARGETS = 4  # as a multiple of kl.target
_RUNAWAY_NATS_A_TOKEN = 1.0  # where there is no target


class Health:
    def __init__(self, method: OnlineConfig, generation: GenerationConfig) -> None:
        self._method = method
        self._generation = generation
        self._is_kl_high: deque[bool] = deque([False] * _RUNAWAY_STEPS, maxlen=_RUNAWAY_STEPS)
        self._warned: set[str] = set()

    def watch(self, metrics: Metrics) -> None:
        signs = {
            "rewards": self._check_rewards(metrics),
            "kl": self._check_kl(metrics),
            "length": self._check_truncation(metrics),
        }
        for kind, message in signs.items():
            if message and kind not in self._warned:
                self._warned.add(kind)
                logger.warning(f"Step {metrics['step']}: {message}")

    def _check_rewards(self, metrics: Metrics) -> str | None:
        if (
            metrics["reward_std"] > 0
            and self._method.compares_samples
            and metrics["tied_groups"] == 1
        ):
            return (
                f"each prompt's samples all got one reward, and {self._method.name} learns from "
                "how they differ. Raise method.samples_per_prompt or generation.temperature, or "
                "use a reward with finer steps."
            )
        if metrics["reward_std"] > 0 or self._method.rollouts == 1:
            return None
        return (
            f"every rollout got the reward {metrics['reward']:.4g}, so nothing tells a better "
            "response from a worse one. Read the samples, and check the reward on them."
        )

    def _check_kl(self, metrics: Metrics) -> str | None:
        if not (isinstance(self._method, PolicyGradientConfig) and self._method.kl.coef):
            return None  # nothing is meant to hold it back
        kl, target = metrics.get("kl", 0.0), self._method.kl.target
        if target is None:
            limit = _RUNAWAY_NATS_A_TOKEN * metrics["response_tokens"]
        else:
            limit = _RUNAWAY_TARGETS * target
        self._is_kl_high.append(kl > limit)
        if not all(self._is_kl_high):
            return None
        return (
            f"KL is running away: it is {kl:.1f} nats a response, and has been above {limit:.3g} "
            f"for {_RUNAWAY_STEPS} steps. Raise method.kl.coef, or lower optimizer.lr."
        )

    def _check_truncation(self, metrics: Metrics) -> str | None:
        most = self._generation.max_new_tokens
        if metrics["truncated"] < _NEARLY_ALL or self._generation.min_new_tokens >= most:
            return None
        return (
            f"{metrics['truncated']:.0%} of the responses were cut off at {most} tokens. If they "
            "should end by themselves, raise generation.max_new_tokens or set generation.stop."
        )
