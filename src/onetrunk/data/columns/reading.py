"""From the `data` section to checked rows."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.held_out import split_off
from onetrunk.data.columns.names import STANDARD_COLUMNS, Purpose, as_list, fold_name
from onetrunk.data.columns.standardise import SHAPE_COLUMNS, Normaliser
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import LoaderConfig, Mixture, RowsConfig, SetConfig, Source
from onetrunk.data.sources import mixtures
from onetrunk.data.sources.open import describe, open_source
from onetrunk.data.sources.rules import Rules
from onetrunk.data.sources.splits import choose_terms, open_terms, spare_validation
from onetrunk.data.sources.stores import Joined, Store
from onetrunk.data.sources.user_code import PREPARE, PreparedRows

__all__ = ["HeldOutPurpose", "Purpose", "make_blank_rows", "read_rows", "read_splits"]

logger = logging.getLogger(__name__)

HeldOutPurpose = Literal["prompts", "judged"] | None

_MOST_REPEATS = 10_000_000  # rows that weights may add to an epoch


class _Part(NamedTuple):
    store: Store
    origin: str
    entry: int  # its place in the list of sources
    label: str | None


def read_rows(
    key: str, source: Source, config: RowsConfig, purpose: Purpose, *, held_out: bool = False
) -> Rows:
    """Read and check a source. With `held_out`, prefer its validation split."""
    reader = _Reader(_make_rules(key, config), source, config)
    return reader.weigh(reader.check(reader.open(held_out), purpose))


def read_splits(
    config: RowsConfig, purpose: Purpose, held_out_purpose: HeldOutPurpose = None
) -> tuple[Rows, Rows | None]:
    """Read the rows to train on, and those to evaluate on.

    With a `held_out_purpose` of "judged", data.eval is read as prompts if it has no responses.
    """
    assert config.train is not None
    rules = _make_rules("data.train", config)
    held_rules = replace(rules, key="data.eval")
    reader = _Reader(rules, config.train, config, config.max_rows)
    train = reader.check(reader.open(held_out=False), purpose)
    held: Rows | None
    if config.eval is not None:
        other = _Reader(held_rules, config.eval, config)
        purpose = "prompts" if held_out_purpose == "prompts" else purpose
        parts = other.open(held_out=True)
        held = other.weigh(other.check(parts, purpose, or_prompts=held_out_purpose == "judged"))
    elif config.held_out == "auto" and (parts := reader.open_validation()):
        held = _Reader(held_rules, [], config).check(parts, purpose)
    else:
        train, held = split_off(train, config.held_out)
    return reader.weigh(train), held


def make_blank_rows(key: str, count: int, config: RowsConfig) -> Rows:
    """Make rows without columns, for an environment that needs only a seed."""
    bare = config.model_copy(update={"prepare": None, "columns": {}, "train": None})
    return read_rows(key, [{}] * count, bare, "episodes")


class _Reader:
    def __init__(
        self, rules: Rules, source: Source, config: RowsConfig, most: int | None = None
    ) -> None:
        self._rules, self.source, self._config, self._most = rules, source, config, most
        self._weights = mixtures.weights_of(source)
        self._prepare = config.prepare.bound(PREPARE) if config.prepare else None
        self._validations: list[tuple[Callable[[], Store], str, _Part]] = []
        self._entries: list[int] = []  # of each part that was checked

    def open(self, held_out: bool) -> list[_Part]:
        is_labelled = any(map(mixtures.is_mixed, (self._config.train, self._config.eval)))
        members = mixtures.list_members(self.source, held_out, self._rules)
        labels, written = mixtures.label_members(members), mixtures.list_entries(self.source)
        parts = []
        for (source, entry), name in zip(members, labels, strict=True):
            is_named = isinstance(source, SetConfig | LoaderConfig)
            is_listed = isinstance(self.source, Mixture)
            label = name if is_listed or (is_named and (is_labelled or source.label)) else None
            rules = self._rules
            if isinstance(source, SetConfig):
                rules = replace(rules, encoding=source.encoding, source=written[entry].name)
            splits, asked = open_source(source, held_out, rules)
            terms = choose_terms(splits, asked, held_out, rules)
            parts.append(_Part(open_terms(splits, terms), describe(source), entry, label))
            if spare := spare_validation(splits, terms):
                self._validations.append((splits[spare], spare, parts[-1]))
        return parts

    def open_validation(self) -> list[_Part]:
        """Open the validation splits beside what was read, if every source has one."""
        if len(self._validations) < len(self._entries):
            return []
        return [
            part._replace(store=open_split(), origin=f"the split {name!r} beside {part.origin}")
            for open_split, name, part in self._validations
        ]

    def check(self, parts: list[_Part], purpose: Purpose, or_prompts: bool = False) -> Rows:
        key = self._rules.key
        self._entries = [part.entry for part in parts]
        stores = self._prepare_all(parts)
        rows = self._join(stores, parts, purpose)
        if or_prompts and not _starts_well(rows):
            rows = self._join(stores, parts, "prompts")
            if _starts_well(rows):
                logger.warning(f"{key} has prompts without responses, so there is no eval/loss.")
        if self._most is not None and self._most < len(rows):
            rows = self._draw(rows, self._most, may_repeat=False)
        rows.check()
        if rows.purpose == "pairs":
            _warn_of_empty_prompts(rows)
        return rows

    def weigh(self, rows: Rows) -> Rows:
        """Repeat the rows of the sources that are too small for their shares."""
        if self._weights is None:
            return rows
        total = mixtures.count_epoch(list(map(len, self._group(rows))), self._weights)
        total = min(total, self._most or total)
        if total > len(rows) + _MOST_REPEATS:
            raise UsageError(
                f"{rows.key}: these weights make an epoch of {total:,} rows out of {len(rows):,}. "
                "Set data.max_rows, or give the largest source more weight."
            )
        return self._draw(rows, total, may_repeat=True)

    def _draw(self, rows: Rows, total: int, may_repeat: bool) -> Rows:
        """Select `total` rows, from each source in proportion to its weight or else its size."""
        if self._weights is None:
            return rows.select(mixtures.spread(len(rows), total))
        chosen: list[int] = []
        counts = mixtures.share_out(total, self._weights)
        for at, (group, count) in enumerate(zip(self._group(rows), counts, strict=True)):
            if not group or not count:
                raise UsageError(
                    f"{rows.key}.{at}: data.held_out or data.max_rows leaves this source no row."
                )
            count = count if may_repeat else min(count, len(group))
            chosen += map(group.__getitem__, mixtures.spread(len(group), count))
        return rows.select(chosen)

    def _group(self, rows: Rows) -> list[list[int]]:
        """List the indices of the rows that came from each entry."""
        groups: list[list[int]] = [[] for _ in range(self._entries[-1] + 1)]
        for index, part in enumerate(rows.parts()):
            groups[self._entries[part]].append(index)
        return groups

    def _prepare_all(self, parts: list[_Part]) -> list[Store]:
        key, stores = self._rules.key, [part.store for part in parts]
        if empty := [part.origin for part in parts if not len(part.store)]:
            raise UsageError(f"{key}: {empty[0]} has no rows.")
        if self._prepare is not None:
            stores = [PreparedRows(part.store, self._prepare, part.label) for part in parts]
        if not any(map(len, stores)):
            origin = " or ".join(part.origin for part in parts[:3])
            raise UsageError(f"{key}: data.prepare kept no row of {origin}. Does it return them?")
        return stores

    def _join(self, stores: list[Store], parts: list[_Part], purpose: Purpose) -> Rows:
        config = self._config
        usual = Normaliser(
            config.columns, config.strip, purpose, config.template_fields, not config.is_version_1
        )
        normalisers = [
            replace(usual, is_padded=one.pads_with_nulls, is_table=one.is_table, label=part.label)
            for one, part in zip(stores, parts, strict=True)
        ]
        return Rows(self._rules.key, Joined.of(stores), normalisers)


def _make_rules(key: str, config: RowsConfig) -> Rules:
    def fold(*names: Iterable[str]) -> frozenset[str]:
        return frozenset(map(fold_name, chain(*names)))

    named = {name: as_list(paths) for name, paths in config.columns.items()}
    rewards = fold(["reward"], [] if config.is_version_1 else named.get("reward", []))
    known = fold(STANDARD_COLUMNS, ["instruction"], config.template_fields or [], *named.values())
    texts = None if config.prepare else known | SHAPE_COLUMNS
    return Rules(key, known, texts, rewards, config.encoding, config.is_version_1)


def _starts_well(rows: Rows) -> bool:
    try:
        return bool(rows[0])
    except UsageError:
        return False


def _warn_of_empty_prompts(rows: Rows) -> None:
    # A prompt in a column such as `query` would otherwise be left out unnoticed.
    sample = rows[:: max(len(rows) // 200, 1)]
    if 4 * sum(row["prompt"] == "" for row in sample) > len(sample):
        logger.warning(
            f"{rows.key}: many pairs have no prompt. If it is in a column, name that in "
            f"data.columns.prompt. The columns are: {', '.join(sorted(map(str, rows.columns)))}."
        )
