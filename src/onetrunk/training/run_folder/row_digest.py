"""Checksums of rows, fine enough to say where they have changed."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from xxhash import xxh3_64

from onetrunk.data.columns.table import Rows

_MOST_BLOCKS = 256


class RowDigest:
    """Of the rows as they were read, so the same file with other line ends is no change."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._block = 1 << ((len(rows) - 1) // _MOST_BLOCKS).bit_length()
        self._sums = []
        items = rows.as_given()
        for _ in range(0, len(rows), self._block):
            digest = xxh3_64()
            for item in islice(items, self._block):
                digest.update(f"{_as_text(item)}\n".encode())
            self._sums.append(digest.hexdigest())

    def record(self) -> dict[str, Any]:
        return {"rows": len(self._rows), "block": self._block, "xxh3_64": " ".join(self._sums)}

    def change_from(self, record: Mapping[str, Any]) -> str | None:
        if record == self.record():
            return None
        rows, block = self._rows, self._block
        parts = [f"had {record['rows']:,} rows, and has {len(rows):,}"] * (
            record["rows"] != len(rows)
        )
        pairs = zip(record["xxh3_64"].split(), self._sums, strict=False)
        first = next((at for at, (then, now) in enumerate(pairs) if then != now), None)
        if first is not None and record["block"] == block:
            where = "at" if block == 1 else f"in the {block:,} rows from"
            parts.append(f"first differs {where} {rows.place(first * block)}")
        return "; ".join(parts)


def _as_text(item: Any) -> str:
    try:
        return _SORTING.encode(item)
    except TypeError:  # keys of several types have no order
        return json.dumps(item, default=_stand_in, skipkeys=True)


def _stand_in(value: Any) -> Any:
    """For what JSON lacks. It has to be the same in every process, which an address is not."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(item, default=_stand_in) for item in value)
    return type(value).__name__ if " at 0x" in str(value) else str(value)


_SORTING = json.JSONEncoder(default=_stand_in, sort_keys=True)
