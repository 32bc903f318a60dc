"""Several sources as one: the files that they stand for, their labels and their shares."""

import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

from onetrunk.data.config import LoaderConfig, Mixture, SetConfig, Source, lists_sources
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


def gives_labels(saved: Any) -> bool:
    """Tell whether the rows of a source, as a run's config.yaml has it, got a `data_source`."""
    if isinstance(saved, Mapping):
        return bool(saved.get("label")) or is_mixed(saved.get("name"))
    return lists_sources(saved) if isinstance(saved, list) else is_mixed(saved)


def list_members(source: Source, held_out: bool, rules: Rules) -> list[Member]:
    members = []
    for at, entry in enumerate(list_entries(source)):
        if is_mixed(entry):
            files = expand_glob(entry.name, held_out, rules)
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
    # Halves all go the same way, so that no count falls short of its share by a whole row.
    edges = [int(total * edge + Fraction(1, 2)) for edge in accumulate(_as_shares(weights))]
    return [end - start for start, end in pairwise([0, *edges])]


def count_epoch(sizes: Sequence[int], weights: Sequence[float]) -> int:
    """Count the rows that it takes to give each source its share and to use every row."""
    return ceil(max(size / share for size, share in zip(sizes, _as_shares(weights), strict=True)))


def _as_shares(weights: Sequence[float]) -> list[Fraction]:
    exact = [Fraction(str(weight)) for weight in weights]
    return [weight / sum(exact) for weight in exact]


def spread(size: int, count: int) -> list[int]:
    """Choose `count` of `size` indices, evenly since files are often sorted. They may repeat."""
    return [index * size // count for index in range(count)]
