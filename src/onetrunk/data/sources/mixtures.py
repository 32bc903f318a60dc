"""Several sources as one: the files that they stand for, their labels and their shares."""

import os
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.data.config import LoaderConfig, Mixture, SetConfig, Source
from onetrunk.data.sources.folders import expand_glob
from onetrunk.data.sources.names import is_glob
from onetrunk.data.sources.rules import Rules


class Member(NamedTuple):
    """One thing to open: an entry of a list, or a file that an entry's glob matched."""

    source: Any
    entry: int


def list_entries(source: Source) -> list[Any]:
    if isinstance(source, Mixture):
        return list(source)
    return [SetConfig(name=source) if isinstance(source, str) else source]


def is_mixed(source: Source | None) -> bool:
    name = source.name if isinstance(source, SetConfig) else source
    return isinstance(name, Mixture) or (isinstance(name, str) and is_glob(name))


def list_members(source: Source, rules: Rules) -> list[Member]:
    members = []
    for at, entry in enumerate(list_entries(source)):
        if is_mixed(entry):
            files = expand_glob(entry.name, rules)
            members += [Member(entry.model_copy(update={"name": str(one)}), at) for one in files]
        else:
            members.append(Member(entry, at))
    return members


def label_members(members: list[Member]) -> list[str]:
    """Name each member by its label, or by as much of its path as tells it from the others."""
    named = (member.source.name for member in members if isinstance(member.source, SetConfig))
    paths = {name: Path(name).absolute() for name in named if Path(name).exists()}

    def label(source: Any, entry: int) -> str:
        if isinstance(source, LoaderConfig):
            return source.label or source.default_name
        if not isinstance(source, SetConfig):
            return str(entry)
        if source.label or (path := paths.get(source.name)) is None:
            return source.label or source.name
        namesakes = [other.parent for other in paths.values() if other.name == path.name]
        return path.relative_to(os.path.commonpath(namesakes)).as_posix()

    return [label(*member) for member in members]


def weights_of(source: Source) -> list[float] | None:
    weights = [getattr(entry, "weight", None) for entry in list_entries(source)]
    is_weighted = isinstance(source, Mixture) and any(weights)
    return [weight or 1.0 for weight in weights] if is_weighted else None


def share_out(total: int, weights: Sequence[float]) -> list[int]:
    """Divide `total` into whole numbers, in proportion to the weights."""
    edges = [round(total * sum(weights[:at]) / sum(weights)) for at in range(len(weights) + 1)]
    return [edges[at + 1] - edges[at] for at in range(len(weights))]


def count_epoch(sizes: Sequence[int], weights: Sequence[float]) -> int:
    """Count the rows that it takes to give each source its share and to use every row."""
    needs = (size * sum(weights) / weight for size, weight in zip(sizes, weights, strict=True))
    return ceil(round(max(needs), 6))


def spread(size: int, count: int) -> list[int]:
    """Choose `count` of `size` indices, evenly since files are often sorted. They may repeat."""
    return [index * size // count for index in range(count)]
