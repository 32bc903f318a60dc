"""A step's rollouts as numbers to plot and as samples to read."""

import math
from statistics import fmean, pstdev

from onetrunk.evaluation.result import Sample
from onetrunk.methods.online import Experience, OnlineConfig
from onetrunk.ops.estimates import masked_mean
from onetrunk.types import Metrics, Rollouts, Scores


def summarised(experience: Experience, method: OnlineConfig) -> Metrics:
    rollouts, scores = experience.rollouts, experience.scores
    totals = scores.total.tolist()
    tied = {"tied_groups": fmean(method.tied_groups(scores, rollouts))}
    return {
        "reward": fmean(totals),
        "reward_std": pstdev(totals) if math.isfinite(sum(totals)) else math.nan,
        **(tied if method.samples_per_prompt > 1 else {}),
        **{f"reward/{name}": fmean(own) for name, own in scores.by_name.items()},
        "kl": experience.kl,
        "entropy": masked_mean(rollouts.entropy, rollouts.mask).item(),
        "response_tokens": fmean(map(len, rollouts.completion_ids)),
        "truncated": fmean((~rollouts.finished).tolist()),
    }


def readable(rollouts: Rollouts, scores: Scores) -> list[Sample]:
    totals, finished = scores.total.tolist(), rollouts.finished.tolist()
    return [
        {
            "prompt": row["prompt"],
            "completion": rollouts.completions[at],
            "finished": finished[at],
            "reward": totals[at],
            **{f"reward/{name}": values[at] for name, values in scores.by_name.items()},
        }
        for at, row in enumerate(rollouts.rows)
    ]
