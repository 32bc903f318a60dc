"""Signs that an online run is not learning, each of which is pointed out once or stops it."""

import logging
from collections.abc import Iterable

from onetrunk.core.errors import TrainingError
from onetrunk.core.types import Metrics
from onetrunk.engine import ranks
from onetrunk.methods.online import OnlineConfig
from onetrunk.methods.policy_gradient import PolicyGradientConfig
from onetrunk.sampling.config import GenerationConfig
from onetrunk.scoring.evaluation.result import Sample
from onetrunk.training.trends import Change, Collapse, Runaway, is_steep

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_RUNAWAY_TARGETS = 4  # as a multiple of kl.target
_RUNAWAY_NATS_A_TOKEN = 1.0  # where there is no target
_FAR_LIMITS, _FAR_STEPS = 4, 3  # so far beyond those, it is bad even if it has stopped rising
_FLAT_STEPS = 3
_MOST_IDLE_STEPS = 5


class Health:
    def __init__(self, method: OnlineConfig, generation: GenerationConfig) -> None:
        self._method = method
        self._generation = generation
        self._kl, self._entropy = Runaway(), Collapse()
        self._far_kls: list[float] = []  # in a row
        # In a row. After rewards have varied, one step without a spread may be plain success.
        self._flat_steps = _FLAT_STEPS
        self._warned: set[str] = set()
        # In a row. No checkpoint has them, so that a run resumes once the cause is mended.
        self._unscored_steps = self._masked_steps = self._refused_steps = 0
        self._unscored_example = ""

    def recall(self, lines: Iterable[Metrics]) -> None:
        """Follow the steps before a resume, without saying again what was said then."""
        for line in lines:
            finite = {name: value for name, value in line.items() if value is not None}
            self._warned |= {kind for kind, sign in self._check_trends(finite).items() if sign}

    def watch(self, metrics: Metrics, samples: list[Sample]) -> None:
        method = self._method
        signs = {
            **(self._check_scores(metrics, samples) if method.learns_from_rewards else {}),
            **self._check_trends(metrics),
            "search": self._check_line_search(metrics),
            "length": self._check_truncation(metrics),
            "tools": self._check_tools(metrics, samples),
        }
        is_masked = isinstance(method, PolicyGradientConfig) and method.mask_unfinished
        self._masked_steps = (self._masked_steps + 1) * (is_masked and metrics["truncated"] == 1)
        for kind, message in signs.items():
            if message and kind not in self._warned:
                self._warned.add(kind)
                logger.warning(f"Step {metrics['step']}: {message}")

    def require_lessons(self) -> None:
        if max(self._unscored_steps, self._masked_steps) >= _MOST_IDLE_STEPS:
            ranks.on_rank_zero(self._give_up)

    def _give_up(self) -> None:
        if self._masked_steps > self._unscored_steps:
            raise TrainingError(
                f"Every response was cut off in {self._masked_steps} steps in a row, so "
                "method.mask_unfinished leaves nothing to learn from. Start again without it, or "
                "with a higher generation.max_new_tokens."
            )
        raise TrainingError(
            f"No sample got a score in {self._unscored_steps} steps in a row, so there is nothing "
            f"to learn from. {self._unscored_example} Have a reward score such samples, and resume."
        )

    def _check_scores(self, metrics: Metrics, samples: list[Sample]) -> dict[str, str | None]:
        self._unscored_steps = self._unscored_steps + 1 if metrics.get("unscored") == 1 else 0
        if unscored := [sample for sample in samples if sample["reward"] is None]:
            self._unscored_example = _describe_unscored(unscored[0])
        return {
            "unscored": self._check_unscored(metrics),
            "rewards": self._check_rewards(metrics, len(samples) - len(unscored)),
        }

    def _check_unscored(self, metrics: Metrics) -> str | None:
        if "unscored" not in metrics:
            return None
        return (
            f"{metrics['unscored']:.0%} of the samples got no score, and are not learned from. "
            f"{self._unscored_example}"
        )

    def _check_rewards(self, metrics: Metrics, scored: int) -> str | None:
        if self._method.compares_samples and scored and "tied_groups" not in metrics:
            return (
                f"no prompt has two samples with a score, and {self._method.name} learns from how "
                "they differ. Have a reward give a low score in place of None."
            )
        if scored < 2:
            return None
        self._flat_steps = 0 if metrics["reward_std"] > 0 else self._flat_steps + 1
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
        if self._flat_steps < _FLAT_STEPS:
            return None
        return (
            f"every rollout got the reward {metrics['reward']:.4g}, so nothing tells a better "
            "response from a worse one. Read the samples, and check the reward on them."
        )

    def _check_trends(self, metrics: Metrics) -> dict[str, str | None]:
        checks = {"kl": self._check_kl, "entropy": self._check_entropy}
        return {
            name: check(metrics)
            for name, check in checks.items()
            if name in metrics and name not in self._warned
        }

    def _check_kl(self, metrics: Metrics) -> str | None:
        if not (isinstance(self._method, PolicyGradientConfig) and self._method.kl.coef):
            return None  # nothing is meant to hold it back
        if (target := self._method.kl.target) is None:
            limit = _RUNAWAY_NATS_A_TOKEN * metrics["response_tokens"]
        else:
            limit = _RUNAWAY_TARGETS * target
        kl, remedy = metrics["kl"], f"Raise method.kl.coef, or lower {self._method.pace_key}."
        far = self._far_kls = [*self._far_kls, kl] if kl > _FAR_LIMITS * limit else []
        rise = self._kl.watch(kl, limit)
        if rise is None and len(far) == _FAR_STEPS:
            if not is_steep(far):
                return (
                    f"the policy is far from its reference, at {kl:.3g} nats a response. {remedy}"
                )
            rise = Change(far[0], kl, _FAR_STEPS)
        return rise and (
            f"KL is running away: it has risen from {rise.start:.3g} to {rise.end:.3g} nats a "
            f"response within {rise.steps} steps. {remedy}"
        )

    def _check_entropy(self, metrics: Metrics) -> str | None:
        fall = self._entropy.watch(metrics["entropy"])
        if fall is None or not self._method.learns_from_rewards:  # a teacher may be that sure
            return None
        has_keys = isinstance(self._method, PolicyGradientConfig)
        return (
            f"entropy has collapsed, from {fall.start:.2f} to {fall.end:.2f} nats a token in "
            f"{fall.steps} steps. Samples now hardly differ from the greedy response, so sampled "
            "figures can rise while greedy ones stand still. Check with `onetrunk eval "
            f"--generation.temperature 0`. To go on exploring, lower {self._method.pace_key}"
            f"{', or raise method.kl.coef or method.entropy_coef' * has_keys}."
        )

    def _check_line_search(self, metrics: Metrics) -> str | None:
        self._refused_steps = self._refused_steps + 1 if metrics.get("step_share") == 0 else 0
        if self._refused_steps < _MOST_IDLE_STEPS:
            return None
        return (
            f"the line search has found no step {self._refused_steps} times in a row, so the "
            "policy stands still. Raise method.line_search_steps or method.cg_damping."
        )

    def _check_tools(self, metrics: Metrics, samples: list[Sample]) -> str | None:
        if not 0 < metrics.get("tool_calls", 0) == metrics["tool_errors"]:
            return None
        turns = (turn for sample in samples for turn in sample["transcript"])
        result = next((turn["content"] for turn in turns if turn["role"] == "tool"), "")
        return f"every call of a tool failed, as in {result!r:.200}."

    def _check_truncation(self, metrics: Metrics) -> str | None:
        most = self._generation.max_new_tokens
        if "turns" in metrics and metrics["truncated"] >= _NEARLY_ALL:
            return (
                f"{metrics['truncated']:.0%} of the episodes met a limit, and ended/* in the log "
                "says which. If they should end by themselves, raise that."
            )
        if metrics["truncated"] < _NEARLY_ALL or self._generation.min_new_tokens >= most:
            return None
        return (
            f"{metrics['truncated']:.0%} of the responses were cut off at {most} tokens. If they "
            "should end by themselves, raise generation.max_new_tokens or set generation.stop."
        )


def _describe_unscored(sample: Sample) -> str:
    silent = [name for name in sample if name.startswith("reward/") and sample[name] is None]
    return (
        f"For example, {', '.join(silent) or 'the score'} was None for the completion "
        f"{sample['completion']!r:.80} to {sample['prompt']!r:.80}."
    )
