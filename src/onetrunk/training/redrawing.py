"""DAPO's dynamic sampling: groups whose scores are all equal make way for new ones."""

from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from onetrunk.methods.online import OnlineConfig
from onetrunk.trainees.joining import interleaved, selected
from onetrunk.types import Metrics, Rollouts, Scores


class Drawn(NamedTuple):
    rollouts: Rollouts
    scores: Scores


def redrawn(
    drawn: Drawn, draw: Callable[[list[int], int], Drawn], method: OnlineConfig
) -> tuple[Drawn, Metrics]:
    """`draw` gets the tied groups and the turn, from 1. What is still tied at the end stays."""
    metrics = {"first_reward": fmean(drawn.scores.total.tolist()), "resampled_groups": 0}
    group_size = method.samples_per_prompt
    for turn in range(1, method.redraws + 1):
        is_tied = method.tied_groups(drawn.scores, drawn.rollouts)
        if not (groups := [group for group, tied in enumerate(is_tied) if tied]):
            break
        metrics["resampled_groups"] += len(groups)
        rows = range(len(is_tied) * group_size)
        staying = [row for row in rows if not is_tied[row // group_size]]
        leaving = [row for row in rows if is_tied[row // group_size]]
        width = max((len(drawn.rollouts.completion_ids[row]) for row in staying), default=0)
        drawn = Drawn(
            *(
                interleaved([(leaving, new), (staying, selected(old, staying, width))])
                for old, new in zip(drawn, draw(groups, turn), strict=True)
            )
        )
    return drawn, metrics
