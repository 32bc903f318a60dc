"""trlX's prompts and samples as rows."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Row
from onetrunk.scoring.rewards.scorer import as_plain

logger = logging.getLogger(__name__)


def prompt_rows(
    key: str, prompts: Iterable[Any], opening: str | None, is_rollout: bool
) -> list[Row]:
    """A prompt's other keys stay together, since `text` or `reward` would mean something."""
    rows = []
    for at, prompt in enumerate(prompts):
        extra = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        if not isinstance(text := extra.pop("prompt", None), str):
            raise UsageError(f"{key}[{at}] should be a string, or a dict with one in 'prompt'.")
        rows.append({"prompt": text or opening, "extra": extra, "is_rollout": is_rollout})
    return rows


def sample_rows(samples: Sequence[Any], rewards: Any, opening: str | None) -> list[Row]:
    """A plain text with a reward is a response to `opening`, as is an output without a prompt."""
    scores = None if rewards is None else as_plain(rewards)
    if scores is not None and len(scores) != len(samples):
        raise UsageError(f"There are {len(samples)} samples and {len(scores)} rewards.")
    rows: list[Row] = []
    for at, sample in enumerate(samples):
        reward = {} if scores is None else {"reward": scores[at]}
        if not isinstance(sample, str):
            rows += [row | reward for row in _turns(at, sample, opening)]
        elif reward and opening:
            rows.append({"prompt": opening, "completion": sample} | reward)
        else:
            rows.append({"text": sample} | reward)
    if len(rows) > len(samples):
        logger.warning(
            "Each output of a dialogue is learned as a sample of its own, with the dialogue's "
            "reward and an EOS."
        )
    return rows


def _turns(at: int, sample: Any, opening: str | None) -> list[Row]:
    parts = list(sample) if isinstance(sample, Iterable) else []
    if not parts or len(parts) % 2 or not all(isinstance(part, str) for part in parts):
        raise UsageError(f"samples[{at}] should be a string, or strings [prompt, output, ...].")
    ends = range(1, len(parts), 2)
    return [{"prompt": "".join(parts[:end]) or opening, "completion": parts[end]} for end in ends]
