"""What a conversion gives, and the marked places that it leaves for the user."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onetrunk.core.errors import UsageError

MARK = "fill_in"


@dataclass(frozen=True)
class Conversion:
    sections: dict[str, Any]
    changes: list[str]  # keys whose effect is now another, or is lost
    needless: list[str]  # keys that are left out at no loss

    @property
    def notes(self) -> list[str]:
        return [*self.changes, *self.needless]


def marked(what: str) -> dict[str, str]:
    return {MARK: what}


def marked_places(sections: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    data, rewards = sections.get("data"), sections.get("rewards")
    places = [("data.train", data.get("train"))] if isinstance(data, dict) else []
    if isinstance(rewards, list):
        places += [(f"rewards.{at}", entry) for at, entry in enumerate(rewards)]
    return ((key, place) for key, place in places if isinstance(place, dict) and MARK in place)


def request(key: str, place: dict[str, Any]) -> str:
    if key == "data.train":
        remedy = "Put a file or a hub id there, or pass --data.train FILE"
    else:
        remedy = f"Put `function: FILE.py:NAME` there, or pass --{key}.function FILE.py:NAME"
    return f"{key}: this place is marked {MARK}, for {place[MARK]}. {remedy}."


def settle_marks(sections: dict[str, Any]) -> None:
    """A flag such as `--rewards.0.model` fills a place by setting a key beside its mark."""
    requests = []
    for key, place in marked_places(sections):
        if place.keys() & {"function", "model", "metric", "url"} or (
            key == "data.train" and "name" in place
        ):
            del place[MARK]
        else:
            requests.append(request(key, place))
    if requests:
        raise UsageError("\n".join(requests))


def tidy(value: float) -> float:
    """Without the noise of binary fractions, so that 0.1 x 48 is written as 4.8."""
    return float(f"{value:.10g}")


def given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, {}, [])}
