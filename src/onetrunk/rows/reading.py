"""From the `data` section to checked rows."""

import logging

from onetrunk.errors import UsageError
from onetrunk.rows.config import RowsConfig, SetConfig, Source
from onetrunk.rows.held_out import split_off
from onetrunk.rows.record import Purpose
from onetrunk.rows.shapes import Normaliser
from onetrunk.rows.sources import describe, open_source
from onetrunk.rows.splits import choose_terms, open_terms, spare_validation
from onetrunk.rows.stores import Store
from onetrunk.rows.table import Rows

__all__ = ["Purpose", "read_rows", "read_splits"]

logger = logging.getLogger(__name__)


def read_rows(
    key: str,
    source: Source,
    config: RowsConfig,
    purpose: Purpose,
    *,
    held_out: bool = False,
) -> Rows:
    """`held_out` prefers the validation split, where a source has several and names none."""
    normalise = Normaliser(config.columns, config.strip, purpose, config.template_fields)
    splits = open_source(key, source, normalise.known_columns)
    store = open_terms(splits, choose_terms(key, splits, _named_split(source), held_out))
    return _checked(key, describe(source), store, normalise)


def read_splits(
    config: RowsConfig, purpose: Purpose, held_out_purpose: Purpose | None = None
) -> tuple[Rows, Rows | None]:
    """The rows to train on, and those to evaluate on."""
    key, origin = "data.train", describe(config.train)
    normalise = Normaliser(config.columns, config.strip, purpose, config.template_fields)
    splits = open_source(key, config.train, normalise.known_columns)
    terms = choose_terms(key, splits, _named_split(config.train), held_out=False)
    train = _checked(key, origin, open_terms(splits, terms), normalise)
    if config.eval is not None:
        purpose = held_out_purpose or purpose
        return train, read_rows("data.eval", config.eval, config, purpose, held_out=True)
    if config.held_out == "auto" and (name := spare_validation(splits, terms)):
        origin = f"the split {name!r} beside {key}"
        return train, _checked("data.eval", origin, splits[name](), normalise)
    return split_off(train, config.held_out)


def _named_split(source: Source) -> str | None:
    return source.split if isinstance(source, SetConfig) else None


def _checked(key: str, origin: str, store: Store, normalise: Normaliser) -> Rows:
    rows = Rows(key, store, normalise)
    if not rows:
        raise UsageError(f"{key}: {origin} has no rows.")
    rows.check()
    if normalise.purpose == "pairs":
        _warn_of_empty_prompts(rows)
    return rows


def _warn_of_empty_prompts(rows: Rows) -> None:
    """A prompt in a column such as `question` would otherwise be left out unnoticed."""
    sample = rows[:: max(len(rows) // 200, 1)]
    if 4 * sum(row["prompt"] == "" for row in sample) > len(sample):
        logger.warning(
            f"{rows.key}: many pairs have no prompt. If it is in a column, name that in "
            f"data.columns.prompt. The columns are: {', '.join(sorted(map(str, rows.columns)))}."
        )
