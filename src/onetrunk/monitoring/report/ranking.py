"""The table of trials with which a sweep's report opens."""

from typing import NamedTuple


class Place(NamedTuple):
    name: str
    values: list[str]  # for each key
    score: float | None
    remark: str  # why there is no score


class Ranking(NamedTuple):
    name: str
    metric: str
    is_highest: bool
    keys: list[str]
    places: list[Place]  # the best first
    config: str  # of the best trial, as YAML
