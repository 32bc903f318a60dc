"""A step's rollouts as numbers to plot and as samples to read."""

from statistics import fmean

from onetrunk.evaluation.result import Sample
from onetrunk.methods.base import Experience
from onetrunk.ops.estimates import masked_mean
from onetrunk.types import Metrics, Rollouts, Scores


def summarised(experience: Experience) -> Metrics:
    rollouts, scores = experience.rollouts, experience.scores
    return {
        "reward": fmean(scores.total.tolist()),
        **{f"reward/{name}": fmean(totals) for name, totals in scores.by_name.items()},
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
