"""From the `data` section to checked rows."""

import logging
from dataclasses import replace
from typing import Literal

from onetrunk.core.errors import UsageError
from onetrunk.data.columns.held_out import split_off
from onetrunk.data.columns.names import Purpose
from onetrunk.data.columns.standardise import Normaliser
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import RowsConfig, Source
from onetrunk.data.sources.open import describe, open_source
from onetrunk.data.sources.splits import Splits, Term, choose_terms, open_terms, spare_validation
from onetrunk.data.sources.stores import Store
from onetrunk.data.sources.user_code import PREPARE, PreparedRows

__all__ = ["HeldOutPurpose", "Purpose", "read_rows", "read_splits"]

logger = logging.getLogger(__name__)

HeldOutPurpose = Literal["prompts", "judged"] | None


def read_rows(
    key: str, source: Source, config: RowsConfig, purpose: Purpose, *, held_out: bool = False
) -> Rows:
    """Read and check a source. With `held_out`, prefer its validation split."""
    return _Reader(config, purpose).read(key, source, held_out)


def read_splits(
    config: RowsConfig, purpose: Purpose, held_out_purpose: HeldOutPurpose = None
) -> tuple[Rows, Rows | None]:
    """Read the rows to train on, and those to evaluate on.

    With a `held_out_purpose` of "judged", data.eval is read as prompts if it has no responses.
    """
    key, reader = "data.train", _Reader(config, purpose)
    splits, terms = reader.choose_splits(key, config.train, held_out=False)
    train = reader.check(key, describe(config.train), open_terms(splits, terms))
    if config.eval is not None:
        purpose = "prompts" if held_out_purpose == "prompts" else purpose
        reader = _Reader(config, purpose, or_prompts=held_out_purpose == "judged")
        return train, reader.read("data.eval", config.eval, held_out=True)
    if config.held_out == "auto" and (name := spare_validation(splits, terms)):
        origin = f"the split {name!r} beside {key}"
        return train, reader.check("data.eval", origin, splits[name]())
    return split_off(train, config.held_out)


class _Reader:
    def __init__(self, config: RowsConfig, purpose: Purpose, or_prompts: bool = False) -> None:
        self._or_prompts = or_prompts
        self._normalise = Normaliser(
            config.columns,
            config.strip,
            purpose,
            config.template_fields,
            config.keeps_whole_messages,
        )
        self._prepare = config.prepare.bound(PREPARE) if config.prepare else None

    def read(self, key: str, source: Source, held_out: bool) -> Rows:
        return self.check(
            key, describe(source), open_terms(*self.choose_splits(key, source, held_out))
        )

    def choose_splits(self, key: str, source: Source, held_out: bool) -> tuple[Splits, list[Term]]:
        splits, asked = open_source(key, source, self._normalise.known_columns, held_out)
        return splits, choose_terms(key, splits, asked, held_out)

    def check(self, key: str, origin: str, store: Store) -> Rows:
        if not len(store):
            raise UsageError(f"{key}: {origin} has no rows.")
        if self._prepare is not None and not len(store := PreparedRows(store, self._prepare)):
            raise UsageError(f"{key}: data.prepare kept no row of {origin}. Does it return them?")
        normalise = replace(self._normalise, is_padded=store.pads_with_nulls)
        rows = Rows(key, store, normalise)
        if self._or_prompts and not _starts_well(rows):
            rows = Rows(key, store, replace(normalise, purpose="prompts"))
            if _starts_well(rows):
                logger.warning(f"{key} has prompts without responses, so there is no eval/loss.")
        rows.check()
        if rows.purpose == "pairs":
            _warn_of_empty_prompts(rows)
        return rows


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
